"""The built-in handler's parts: LMI's request schema and replies, over our engine."""
