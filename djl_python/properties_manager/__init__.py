"""Typed views of a model's properties."""
