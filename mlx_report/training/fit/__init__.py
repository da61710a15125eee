"""Estimate the memory and time that a fine-tune needs, by measuring real training steps."""
