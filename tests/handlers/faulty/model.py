"""The built-in handler, on a runner that certain tokens break. There is no `handle` here."""

import os
import time

from djl_python.engine.runners.kernel_runner import KernelRunner

RAISES, CRASHES, HANGS = 101, 102, 103  # as the first token of a prompt
sound_forward = KernelRunner.forward


def forward(self, chunks, logits):
    firsts = {chunk.sequence.tokens[0] for chunk in chunks}
    if RAISES in firsts:
        raise RuntimeError("the step broke")
    if CRASHES in firsts:
        os._exit(11)
    time.sleep(600 if HANGS in firsts else float(os.environ.get("STEP_SECONDS", 0)))
    sound_forward(self, chunks, logits)


KernelRunner.forward = forward
