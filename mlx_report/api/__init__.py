"""The Python API: one function for each command, which returns a result that can be shown."""
