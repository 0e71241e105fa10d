"""Find a model's GGUF file, and give it the folder that the rest of the worker expects."""
