"""The built-in handler when the model itself goes wrong."""

import json
import shutil

import pytest

from djl_python import Input
from djl_python.huggingface import HuggingFaceService
from protocol.wire.batch import decode_item
from tests.djl_python.engine.models import save_tiny_model

CAT = 2644


@pytest.fixture
def service(tmp_path, smol_folder):
    """A model that computes NaN from the token " cat" on."""
    save_tiny_model(tmp_path, "llama", vocab_size=49152)
    shutil.copy(smol_folder / "tokenizer.json", tmp_path)
    service = HuggingFaceService()
    service.initialize({"model_dir": str(tmp_path), "rolling_batch": "auto"})
    runner = service.rolling_batch.generator.engine.runner
    forward = runner.forward

    def overflowing(chunks, logits):
        forward(chunks, logits)
        owners = [chunk.sequence for chunk in chunks for _ in chunk.logit_positions]
        logits[[row for row, owner in enumerate(owners) if CAT in owner.request.prompt_ids]] = float("nan")

    runner.forward = overflowing
    return service


def run(service, *prompts, **properties):
    """Step as the frontend does, and return each request's last item."""
    bodies, last_items = [json.dumps({"inputs": prompt}).encode() for prompt in prompts], {}
    while active := [index for index in range(len(prompts)) if index not in last_items]:
        inputs = Input()
        inputs.properties, properties = properties | {"batch_size": len(active)}, {}
        for position, index in enumerate(active):
            inputs.content.add(f"batch_{position:03}.data", bodies[index])
            inputs.content.add(f"batch_{position:03}.seed", b"1")
        items = map(decode_item, service.inference(inputs).content.values)
        last_items |= {index: item for index, item in zip(active, items, strict=True) if item.last}
    return [last_items[index] for index in range(len(prompts))]


def test_nan_logits_fail_their_request_alone(service):
    poisoned, bystander = run(service, "A cat sat", "A dog sat")
    assert (poisoned.code, "NaN" in poisoned.error) == (424, True)
    assert [bystander] == run(service, "A dog sat")
    assert service.rolling_batch.generator.engine.scheduler.pool.in_use == 0


def test_a_reset_after_a_failed_step_serves_the_newcomers_in_it(service, monkeypatch):
    expected = run(service, "A dog sat")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(service.rolling_batch.generator.engine.runner, "forward", lambda *_: 1 / 0)
        run(service, "One", "Two")
    assert run(service, "A dog sat", reset_rollingbatch="true") == expected
    assert service.rolling_batch.generator.engine.scheduler.pool.in_use == 0
