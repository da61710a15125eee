"""Stored runs, shown to people and handed to other programs."""
