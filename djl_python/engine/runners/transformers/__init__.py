"""Runners that use transformers' own code for a model."""
