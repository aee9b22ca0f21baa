"""The solver of `gradient_descent`, which takes a fixed number of steps."""
