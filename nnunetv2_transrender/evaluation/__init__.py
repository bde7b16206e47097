"""Segmentation metrics, their statistics, data leakage checks and the evaluation report. Loads no torch."""
