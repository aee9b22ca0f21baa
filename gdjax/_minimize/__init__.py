"""The solver of `minimize`, which runs a method until its point is confirmed."""
