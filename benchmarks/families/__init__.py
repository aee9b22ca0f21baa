"""One module a family. Each has `run(options)`, which prints tables through the harness."""
