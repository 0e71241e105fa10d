"""CPU kernels, compiled for the host by Numba.

One rule makes results independent of the batch: every sum runs in an order that depends only on the model's
shape and on absolute token positions. Tile sizes and thread counts decide who adds, never in which order.
"""
