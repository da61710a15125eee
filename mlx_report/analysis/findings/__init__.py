"""Diagnosing what went wrong in a run, a sweep or a data set, and advising what to do."""
