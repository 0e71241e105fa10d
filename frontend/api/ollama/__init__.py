"""Ollama's API, for the models that are being served."""
