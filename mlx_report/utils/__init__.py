"""Utilities and basic types that every other layer uses."""
