"""Turns a decoder's description and its tensors into the operations that `kernels.decoder.forward` runs."""
