"""The server process: HTTP in front, a rolling batch in the middle, worker processes behind."""
