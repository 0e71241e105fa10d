"""The served models: their registry, and each one's pool of workers and adapters."""
