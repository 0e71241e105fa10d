"""One file for each model family that the kernels cover: how its config describes its layers."""
