"""Whether a fine-tune fits the memory, and how long it takes, by measuring real steps."""
