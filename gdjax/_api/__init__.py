"""The entry points. Each checks its input, poses the problem, runs it and reports."""
