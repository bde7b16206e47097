"""Converts stroke datasets to nnU-Net's raw format: the `transrender-convert` command."""
