"""`rollserve bench`: a load generator for any TGI, TEI or OpenAI server."""
