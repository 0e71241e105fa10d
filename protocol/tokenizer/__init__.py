"""The model's tokenizer, with no torch and no transformers."""
