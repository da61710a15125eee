"""Sending a run's journal to trackers, during the run or after it, and sending notifications."""
