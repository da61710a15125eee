"""A second process that feeds trackers and sends notices, and outlives its trainer."""
