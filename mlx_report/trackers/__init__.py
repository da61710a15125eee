"""Delivery of a journal to outside services."""
