"""One worker process: launching it, and the link to it."""
