"""The text side of the engine's token ids: detokenising, stop strings and grammars."""
