"""Trained models on disk: their checkpoints, records, training cases, tuning, card and export."""
