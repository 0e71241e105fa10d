"""Getting a model ready for its first worker: files fetched and unpacked, requirements installed."""
