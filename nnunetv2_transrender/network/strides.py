"""The strides of the resolution levels, shared by the network, the loss and the reports."""

LOCAL_STRIDES = (1, 2, 4, 8, 16)
GLOBAL_STRIDES = (4, 8, 16, 32)
RENDER_STRIDES = LOCAL_STRIDES[::-1]
COARSE_STRIDE = GLOBAL_STRIDES[-1]
