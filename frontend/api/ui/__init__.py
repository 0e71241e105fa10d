"""The live page at `/ui`: a playground beside the rolling batch as it runs."""
