"""What `/metrics` reports."""
