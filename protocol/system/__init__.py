"""What a process needs to know of its machine."""
