"""Tokenise prompts and render chats off the event loop."""
