"""Getting a journal to the trackers, during the run or after it."""
