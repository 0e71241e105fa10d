"""Settings: where each comes from, and which source wins."""
