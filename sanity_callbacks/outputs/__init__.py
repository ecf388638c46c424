"""Where a report goes: the console, a file, and the `check` and `run` commands."""
