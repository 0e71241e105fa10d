"""HTTP in any dialect: listeners, middleware, reading a body and streaming a reply."""
