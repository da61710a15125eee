"""Statistics on stored results: confidence intervals, verdicts, rankings and diagnoses."""
