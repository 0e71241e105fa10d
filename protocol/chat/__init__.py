"""The chat pipeline that every dialect stands on: a conversation goes in, and answer events come out."""
