import pytest

from frontend.config import read_model_config
from protocol.errors import LoadError

CLEAN = "option.model_id=a/b\noption.max_rolling_batch_size=8\noption.note=é\njob_queue_size=5\n"


def read(folder, content, overrides=None, environment=None):
    (folder / "serving.properties").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_model_config(str(folder), overrides or {}, environment or {})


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
    assert (config.settings.job_queue_size, config.handler_properties["note"].strip()) == (5, "é")


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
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
