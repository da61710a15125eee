"""Runs made from what other programs wrote."""
