"""Cases and datasets: scans, masks, subjects and their metadata. Does not import torch."""
