"""The commands, and the life of the server that they start."""
