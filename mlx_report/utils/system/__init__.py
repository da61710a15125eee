"""Information about the process and the machine."""
