"""The on-disk format of a run, and the code that writes and reads it."""
