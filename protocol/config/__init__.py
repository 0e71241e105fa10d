"""Settings that both processes read."""
