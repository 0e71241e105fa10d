"""Accounting for what sequences keep between steps: blocks of keys and values, windows of them, and states."""
