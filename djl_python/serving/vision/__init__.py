"""From the URLs in a request to the embeddings that stand for their images."""
