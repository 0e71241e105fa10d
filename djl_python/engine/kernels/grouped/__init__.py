"""Weights that are small integer codes with a scale for each group, as in GGUF, AWQ and GPTQ.

Their values stay exactly those of the file. Inputs are rounded to 8 bits, with a scale for each 32.
"""
