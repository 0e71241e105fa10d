"""A misspelt key is warned of, wherever it was set, and a handler's own key is not."""

import pytest

from frontend.config.model import ModelSource, model_keys, read_model_config
from frontend.config.near_misses import find_meant
from frontend.config.server import read_server_config
from protocol.config.properties import Entry

HANDLERS_OWN = """
    precision patch_size model_dir model_name model_path model_type model_version model_url top_k top_p max_k max_len
    max_length max_tokens max_new_tokens max_input_len max_output_len max_batch_size max_pages min_model_len num_workers
    num_beams num_threads temperature threshold thresh labels language mask mode type tasks padding polling device seed
    timeout prompt template sampler scheduler image_size sample_rate cache_dir log_level region version vision venv
    tokenizer_id normalize_text use_cache trust reranking return_tuple checkpoint bucket prefix greeting n_positions
"""


def warnings(folder, file="", overrides=None, environment=None):
    (folder / "serving.properties").write_text(file)
    source = ModelSource(str(folder), "m", overrides=overrides or {})
    findings = read_model_config(source, folder, read_server_config(environment or {})).findings
    return [finding.text for finding in findings if finding.level == "warning"]


def test_in_the_file_on_the_command_line_and_in_a_variable(tmp_path):
    for (text,) in (
        warnings(tmp_path, "option.quantise=int8"),
        warnings(tmp_path, overrides={"option.quantise": Entry("int8", "--set")}),
        warnings(tmp_path, environment={"OPTION_QUANTISE": "int8"}),
    ):
        assert text.endswith("did you mean option.quantize?")


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("option.normalise", "option.normalize"),
        ("option.quantisation", "option.quantization"),
        ("option.qantise", "option.quantize"),
        ("option.dtpye", "option.dtype"),
        ("option.treds", "option.threads"),
        ("opiton.model_id", "option.model_id"),
        ("gpu.maxWorker", "gpu.maxWorkers"),
        ("client_timeuot", "client_timeout"),
    ],
)
def test_the_key_that_was_meant_is_named(tmp_path, key, meant):
    (text,) = warnings(tmp_path, f"{key}=1")
    assert text.endswith(f"did you mean {meant}?")


def test_every_key_with_a_letter_swapped_doubled_or_wrong():
    known = model_keys()
    for key in known:
        for typo in (key[:-2] + key[-1] + key[-2], key + key[-1], key[:-2] + "q" + key[-1]):
            assert typo in known or find_meant(typo, known), typo


def test_no_false_alarm(tmp_path):
    own = [f"{prefix}{key}=1" for key in HANDLERS_OWN.split() for prefix in ("", "option.")]
    assert warnings(tmp_path, "\n".join([*own, "gpu.reserved_memory_mb=1", "option.sessions_path=/x"])) == []


def test_a_server_key(tmp_path):
    (file := tmp_path / "config.properties").write_text("inference_adress=x\nnumber_of_netty_threads=2\nbatch_size=2")
    texts = [finding.text for finding in read_server_config({"SERVING_FAIL_FATS": "1"}, file).near_misses()]
    assert [text.rpartition(" ")[2] for text in texts] == ["inference_address?", "fail_fast?"]
