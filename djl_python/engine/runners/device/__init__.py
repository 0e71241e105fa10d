"""The packed runner for GPUs and for several ranks: pages, attention and sampling all stay on torch's device.

`runner` turns a step into a `plan`, and every `rank` carries that out. All of it but `graphs` also runs on the CPU.
"""
