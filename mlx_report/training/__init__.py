"""A launcher's run, from its adapter folder to its end."""
