"""The exported names that both do a job and show its result."""
