"""What one request can do to the others. `__main__.py` has the command."""
