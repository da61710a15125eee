"""The tracker protocol, and a file for each SDK."""
