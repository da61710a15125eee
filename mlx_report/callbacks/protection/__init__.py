"""What protects training: best weights, stops, checkpoints and signals."""
