"""The loop that drives the engine, and all that turns its token ids into a served model."""
