"""Simulation of diffusion MRI: a head phantom is generated, given infarcts, and imaged."""
