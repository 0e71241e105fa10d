"""From a conversation to a prompt. `probe` learns what a template lacks, `repair` makes up for it, `prompt` renders."""
