"""The parts of the built-in handler, `djl_python.huggingface`."""
