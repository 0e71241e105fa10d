"""The built-in handler, on a runner that certain tokens break. There is no `handle` here."""

import os
import time
from pathlib import Path

from djl_python.engine.errors import DeviceLost
from djl_python.engine.runners.kernel_runner import KernelRunner

RAISES, CRASHES, HANGS, LOSES_DEVICE = 101, 102, 103, 104  # as the first token of a prompt
sound_forward = KernelRunner.forward

while "HOLD_FILE" in os.environ and Path(os.environ["HOLD_FILE"]).exists():  # no worker loads meanwhile
    time.sleep(0.01)


def forward(self, chunks, logits):
    firsts = {chunk.sequence.tokens[0] for chunk in chunks}
    self.is_lost = LOSES_DEVICE in firsts
    if RAISES in firsts or self.is_lost:
        raise RuntimeError("the step broke")
    if CRASHES in firsts:
        os._exit(11)
    time.sleep(600 if HANGS in firsts else float(os.environ.get("STEP_SECONDS", 0)))
    sound_forward(self, chunks, logits)


def check_device(self):
    if self.is_lost:
        raise DeviceLost("a bad address")


KernelRunner.forward, KernelRunner.check_device = forward, check_device
