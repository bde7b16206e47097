"""The TransRender network, in plain torch and timm.

Shapes: B slices, C feature channels, K classes or regions, H x W pixels, N points.
A level of stride s has ceil(H / s) x ceil(W / s) cells, so any slice size works without padding.
"""
