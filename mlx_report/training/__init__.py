"""Run a trainer for a launcher command: saves, evaluation, resuming and the LoRA loop."""
