"""Runners turn a step's chunks into logits."""
