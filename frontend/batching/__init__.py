"""The queue, and the ways in which its jobs become calls to a worker."""
