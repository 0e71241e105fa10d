"""Draft tokens from a small model, or from the model's own MTP head.

A draft samples with the random number, the penalties and the grammar that the model will use at that position. As in
`speculation.py`, its guess stands only if it is the model's own token. So nothing here can change an answer.
"""
