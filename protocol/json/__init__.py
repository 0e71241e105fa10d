"""JSON of any size, read and written within limits and without holding the GIL for long."""
