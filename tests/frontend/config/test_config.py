import pytest

from frontend.config.model import ModelSource, read_model_config
from frontend.config.server import read_server_config
from frontend.config.startup import sources_from_keys
from protocol.compatibility import review_options
from protocol.config.properties import Entry, without_prefix
from protocol.errors import LoadError

CLEAN = "option.model_id=a/b\noption.max_rolling_batch_size=8\noption.note=é\njob_queue_size=5\n"


def read(folder, content, overrides=None, environment=None):
    (folder / "serving.properties").write_bytes(content if isinstance(content, bytes) else content.encode())
    source = ModelSource(
        str(folder), "m", None, {key: Entry(value, "--set") for key, value in (overrides or {}).items()}
    )
    return read_model_config(source, folder, read_server_config(environment or {}))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", " \t\n  "),
        CLEAN.replace("=", " = "),
        CLEAN.replace("=", ":"),
        "! comment\n\n" + CLEAN.rstrip(),
    ],
)
def test_a_file_as_people_save_it(tmp_path, content):
    config = read(tmp_path, content)
    assert (config.options.model_id, config.options.max_rolling_batch_size) == ("a/b", 8)
    assert (config.settings.job_queue_size, without_prefix(config.entries)["note"].strip()) == (5, "é")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_another_encoding_is_named(tmp_path, encoding):
    with pytest.raises(LoadError, match=r"serving\.properties is not UTF-8"):
        read(tmp_path, CLEAN.encode(encoding))


def test_a_bad_value_names_key_value_and_file(tmp_path):
    with pytest.raises(LoadError, match=r"option\.predict_timeout: .*'soon'.*serving\.properties"):
        read(tmp_path, "option.predict_timeout=soon")


def test_the_command_line_beats_the_file_which_beats_the_environment(tmp_path):
    environment = {"OPTION_MODEL_ID": "env", "OPTION_REVISION": "env", "OPTION_MAX_ROLLING_BATCH_SIZE": "1"}
    options = read(tmp_path, CLEAN, {"option.model_id": "set"}, environment).options
    assert (options.model_id, options.max_rolling_batch_size, options.revision) == ("set", 8, "env")


def test_each_source_of_a_model_key_beats_the_weaker_ones(tmp_path):
    environment, file, overrides = {}, "", {}
    assert read(tmp_path, file).options.predict_timeout == 120
    for seconds, source in enumerate(
        ["PREDICT_TIMEOUT", "OPTION_PREDICT_TIMEOUT", "file", "SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS", "--set"],
        start=1,
    ):
        if source == "file":
            file = f"option.predict_timeout={seconds}"
        elif source == "--set":
            overrides["option.predict_timeout"] = str(seconds)
        else:
            environment[source] = str(seconds)
        assert read(tmp_path, file, overrides, environment).options.predict_timeout == seconds


def test_variables_become_keys(tmp_path):
    environment = {
        "OPTION_ENTRYPOINT": "x.py",
        "OPTION_ENGINE": "MPI",
        "OPTION_mixedCase": "kept",
        "OPTION_EMPTY": "",
        "ARGS_COLOUR": "red",
        "SERVING_JOB_QUEUE_SIZE": "7",
        "SAGEMAKER_NUM_MODEL_WORKERS": "3",
        "MAX_BATCH_SIZE": "9",
        "TENSOR_PARALLEL_DEGREE": "max",
        "ENABLE_CUDA_GRAPHS": "true",
    }
    assert without_prefix(read(tmp_path, "", environment=environment).entries) == {
        "entryPoint": "x.py",
        "engine": "MPI",
        "mixedCase": "kept",
        "colour": "red",
        "job_queue_size": "7",
        "minWorkers": "3",
        "maxWorkers": "3",
        "max_rolling_batch_size": "9",
        "tensor_parallel_degree": "1",
        "enforce_eager": "false",
    }


def test_aliases(tmp_path):
    file = "max_dynamic_batch_size=2\nminWorkers=1\ncpu.minWorkers=2\ngpu.minWorkers=3\noption.s3url=s3://b/k"
    config = read(tmp_path, file, environment={"SERVING_BATCH_SIZE": "8"})
    assert (config.settings.batch_size, config.settings.min_workers, config.options.model_id) == (2, 2, "s3://b/k")
    assert config.options.rolling_batch == "disable"
    assert read(tmp_path, "batch_size=4\nmax_dynamic_batch_size=2").settings.batch_size == 4
    assert read(tmp_path, "option.batch_size=4").settings.batch_size == 1


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("option.max_rolling_batch_sise", "option.max_rolling_batch_size"),
        ("option.entrypoint", "option.entryPoint"),
        ("options.model_id", "option.model_id"),
        ("min_workers", "minWorkers"),
        ("option.auto_truncat", "option.auto_truncate"),
        ("option.job_queue_size", "job_queue_size"),
        ("max_request_size", "config.properties"),
    ],
)
def test_a_near_miss_gets_a_warning(tmp_path, key, meant):
    (finding,) = read(tmp_path, f"{key}=1\noption.my_own_key=1\noption.dtype=fp16").findings
    assert (finding.level, key in finding.text, meant in finding.text) == ("warning", True, True)


def test_a_value_that_looks_like_off_but_is_not(tmp_path):
    assert "counts as auto" in read(tmp_path, "option.rolling_batch=false").findings[0].text
    config = read(tmp_path, "option.rolling_batch=Disable\nengine=PYTHON")
    assert (config.options.is_rolling, config.findings) == (False, [])


def test_a_jvm_engine_is_refused(tmp_path):
    with pytest.raises(LoadError, match="engine='TensorFlow'"):
        read(tmp_path, "engine=TensorFlow")


def test_options_of_other_engines():
    properties = {
        "engine": "MPI",
        "rolling_batch": "lmi-dist",
        "quantize": "hqq",
        "enforce_eager": "true",
        "swap_space": "4",
    }
    findings = review_options(properties | {"tensor_parallel_degree": "4", "load_in_8bit": "False"})
    assert [(level, text.split(":")[-1] if level == "warning" else text[:21]) for level, text in findings] == [
        ("error", "option.quantize='hqq'"),
        ("warning", " option.swap_space"),
        ("info", "Rollserve's own engin"),
    ]


def test_each_source_of_a_server_key_beats_the_weaker_ones(tmp_path):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/config.properties").write_text("max_request_size=1\nerror_rate_any=3/PT30S")
    environment, flags = {"MODEL_SERVER_HOME": str(tmp_path)}, {"max_request_size": Entry("2", "flag")}
    settings = read_server_config(environment).settings
    assert (settings.max_request_size, settings.error_rate_any.window.seconds) == (1, 30)
    assert read_server_config(environment, flags=flags).settings.max_request_size == 2
    for name, size in (
        ("SERVING_MAX_REQUEST_SIZE", 3),
        ("SAGEMAKER_MAX_PAYLOAD_IN_MB", 3 << 20),
        ("SAGEMAKER_MAX_REQUEST_SIZE", 3),
    ):
        environment[name] = "3"
        assert read_server_config(environment, flags=flags).settings.max_request_size == size


def startup(home, **environment):
    config = read_server_config({"MODEL_SERVER_HOME": str(home), **environment})
    return [(each.name, each.version, each.url.removeprefix(str(home))) for each in sources_from_keys(config)]


def test_which_models_a_server_starts_with(tmp_path):
    store = {"SERVING_MODEL_STORE": "store"}
    (tmp_path / "store").mkdir()
    assert startup(tmp_path, HF_MODEL_ID="org/a-b", **store) == [("org_a_b", None, "hf://org/a-b")]
    for name in ("one", ".hidden"):
        (tmp_path / "store" / name).mkdir()
    (tmp_path / "store/t-wo.tar.gz").touch()
    assert startup(tmp_path, **store) == [("one", None, "/store/one"), ("t_wo", None, "/store/t-wo.tar.gz")]
    (tmp_path / "store/serving.properties").touch()
    assert startup(tmp_path, HF_MODEL_ID="org/a-b", **store) == [("store", None, "/store")]
    assert startup(tmp_path, SERVING_LOAD_MODELS="NONE", **store) == []
    assert startup(tmp_path, SERVING_LOAD_MODELS="[a:v1:Python:*]=file:/x, b=y https://h/m.zip?s=1") == [
        ("a", "v1", "file:/x"),
        ("b", None, "/y"),
        ("m", None, "https://h/m.zip?s=1"),
    ]


@pytest.mark.parametrize(
    ("file", "expected"), [("option.model_id=a/b", "a/b"), ("option.model_id=", "c/d"), ("", "c/d")]
)
def test_hf_model_id_fills_what_the_file_leaves_open(tmp_path, file, expected):
    (tmp_path / "serving.properties").write_text(file)
    server = read_server_config({"SERVING_MODEL_STORE": str(tmp_path), "HF_MODEL_ID": "c/d", "HF_REVISION": "r"})
    (source,) = sources_from_keys(server)
    config = read_model_config(source, tmp_path, server)
    assert (config.options.model_id, config.options.revision) == (expected, "r")
    assert ("beats HF_MODEL_ID" if expected == "a/b" else "from HF_MODEL_ID") in config.findings[0].text
