"""`sweep`: training several settings, and stopping the worse ones early."""
