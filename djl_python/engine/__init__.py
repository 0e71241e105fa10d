"""Continuous batching over token ids: scheduler, KV blocks, sampling and the model runners."""
