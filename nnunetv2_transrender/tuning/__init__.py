"""Selection of a probability threshold and a minimum lesion size on validation cases."""
