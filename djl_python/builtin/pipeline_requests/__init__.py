"""From a request to the arguments of a transformers pipeline.

A pipeline trusts its caller: it opens a path or fetches a URL wherever it expects media, and some of its parameters
load code. So it gets media already decoded, and only parameters whose effect is known and bounded.
"""
