"""The solver of `solve` and `linear_regression`: preconditioned conjugate gradients."""
