"""From the engine's token ids to text: detokenising, stop strings and token events."""
