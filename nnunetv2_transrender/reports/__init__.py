"""Templates, figure helpers and table writers that all reports share. Nothing here imports torch."""
