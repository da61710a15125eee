"""What went wrong in a run or a sweep, and what to do about it."""
