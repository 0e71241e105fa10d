import sys

import pytest


@pytest.fixture
def interpreter(monkeypatch):
    """Triton's kernels run on the CPU, slowly."""
    if sys.platform != "linux":
        pytest.skip("Triton is made for Linux")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr("djl_python.engine.runners.device.triton_attention._MOST_SPLITS", 4)  # programs take turns here
