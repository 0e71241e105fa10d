"""Backends that generate a step at a time."""
