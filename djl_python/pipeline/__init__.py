"""Text generation in your own process, on the server's engine, with DeepSparse's calls."""

from djl_python.pipeline.inputs import TextGenerationInput
from djl_python.pipeline.outputs import GeneratedText, TextGenerationOutput
from djl_python.pipeline.text_generation import Pipeline, TextGeneration

__all__ = ["GeneratedText", "Pipeline", "TextGeneration", "TextGenerationInput", "TextGenerationOutput"]
