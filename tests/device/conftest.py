import pytest


@pytest.fixture
def interpreter(monkeypatch):
    """Triton's kernels run on the CPU, slowly."""
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr("djl_python.engine.device.triton_attention._MOST_SPLITS", 4)  # programs take turns here
