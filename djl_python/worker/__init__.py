"""The worker process: it loads a handler module and serves the frontend's calls with it."""
