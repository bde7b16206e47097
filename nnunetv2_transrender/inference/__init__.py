"""Prediction of masks from scans: `transrender predict`, `segment`, and the final validation of a fold."""
