"""What the other tests rely on can fail."""

import pytest

from tests.support import SMOL, first_available


def test_a_metric_that_does_not_exist_is_an_error(smol):
    assert smol.metric("DJLServingStart_total") == 1
    assert "ModelLoadingError_total" not in {name for name, *_ in smol.metrics()}
    assert smol.metric("ModelLoadingError_total") == 0
    for name in ("NoSuchMetric", "WorkerRestarts", "QueueDepth_total", "RequestLatency"):
        with pytest.raises(KeyError, match=name):
            smol.metric(name)


def test_the_chat_model_is_the_first_that_can_be_had(tmp_path):
    missing, without_weights = str(tmp_path / "missing"), str(tmp_path)
    assert first_available(missing, without_weights, SMOL, missing) == SMOL
    assert first_available(missing, without_weights) is None
