"""Lesion volumes and territories of masks without a reference, and their report. Nothing here imports torch."""
