"""The kernels for ARM, run under QEMU. See `__main__`."""
