"""Measurements, and the verdicts and rankings that follow from them."""
