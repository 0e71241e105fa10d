"""`rollserve check` names the runner that a load would try first."""

import json

import pytest

from djl_python.builtin.preview import preview

SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
LLAMA = dict.fromkeys(SIZES, 32) | {"model_type": "llama", "head_dim": 8}
QUANTIZED_LLAVA = {"model_type": "llava", "text_config": LLAMA, "quantization_config": {"quant_method": "novel"}}
TORCH = "transformers, packed if it can be"


@pytest.mark.parametrize(
    ("config", "options", "runner", "warning"),
    [
        (LLAMA, {}, "CPU kernels", ""),
        (LLAMA, {"runner": "own_cache"}, "transformers, own cache", ""),
        (QUANTIZED_LLAVA, {}, f"{TORCH}, since the kernels do not cover quant_method='novel'", ""),
        (LLAMA, {"tensor_parallel_degree": "2"}, f"{TORCH}, on the CPU, as 2 ranks if it can be split", ""),
        (LLAMA, {"tensor_parallel_degree": "4"}, "CPU kernels", "it has only 2 of the cores"),
    ],
)
def test_the_runner_follows_from_the_config_and_the_options(tmp_path, config, options, runner, warning):
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = preview(tmp_path, options | {"threads": "2"})
    assert report["runner"] == runner
    assert "".join(finding.text.partition("since ")[2] for finding in report["findings"]) == warning
