"""What can be learned about the process and the machine."""
