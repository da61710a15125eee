"""The progress bar: `ProgressMeter`, and how it is drawn in a terminal or a notebook."""
