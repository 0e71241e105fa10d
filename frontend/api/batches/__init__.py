"""OpenAI's files and batches: many requests at once, answered behind the live ones, and kept on disk."""
