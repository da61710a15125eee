"""Import runs from the logs and files that other training programs wrote."""
