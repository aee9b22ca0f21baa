"""Methods for `minimize`."""
