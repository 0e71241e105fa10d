"""Text handling that both processes need, with no torch."""
