"""Presentation of runs and results: terminal output, HTML, model cards, JSON and CSV."""
