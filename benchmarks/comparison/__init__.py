"""Rollserve against the fastest other CPU engines. See `__main__`."""
