"""A verdict for a trainer that validates by itself. Nothing that fails here ends its training."""
