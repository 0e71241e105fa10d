"""Models that read a whole input at once: embedders, classifiers and rerankers."""
