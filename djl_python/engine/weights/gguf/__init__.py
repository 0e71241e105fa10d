"""GGUF files: their headers, and the blocks in which they store weights."""
