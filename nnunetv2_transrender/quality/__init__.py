"""Input checks: whether a scan is valid, and whether it resembles the training scans of a model."""
