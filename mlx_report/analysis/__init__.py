"""What stored runs and console logs say."""
