"""`djl_python`'s classes and helpers, with no server."""

import importlib
import inspect
import io
import json
import subprocess
import sys
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays
from PIL import Image

from djl_python import Input, Output, PairList, SessionManager, huggingface, np_util, other_engines, test_model
from djl_python.encode_decode import decode, encode
from djl_python.errors import explain_failed_load
from djl_python.input_parser import parse_input_with_formatter
from djl_python.output_formatter import (
    _json_chat_output_formatter,
    _json_output_formatter,
    _jsonlines_chat_output_formatter,
    _jsonlines_output_formatter,
    _sse_chat_output_formatter,
)
from djl_python.properties_manager.hf_properties import HuggingFaceProperties
from djl_python.properties_manager.properties import Properties
from djl_python.request import Request
from djl_python.request_io import RequestOutput, Sequence, TextInput, Token
from djl_python.rolling_batch.rolling_batch import RollingBatch, stop_on_any_exception, take_formatted
from djl_python.test_model import create_concurrent_batch_request, create_numpy_request, decode_encoded_output_binary
from djl_python.utils import rolling_batch_inference
from tests.support import EXAMPLES, sse_events


def body(data, **properties):
    inputs = Input()
    inputs.content.add("data", bytearray(data))
    inputs.properties |= properties
    return inputs


def test_pair_list():
    pairs = PairList(pair_list=[("a", 1), (None, 2)], pair_map={"a": 3})
    pairs.add("skipped", None)
    pairs.add(pair=("first", 0), index=0)
    pairs.add_all(PairList(["z"], [9]))
    assert (pairs.get_keys(), pairs.get_values()) == (["first", "a", None, "a", "z"], [0, 1, 2, 3, 9])
    assert (pairs.get("a"), pairs.get("missing"), pairs.size(), pairs.key_at(4)) == (1, None, 5, "z")
    with pytest.raises(ValueError, match="1 keys and 0 values"):
        PairList(["a"], [])


def test_input_lookups():
    inputs = Input()
    assert (inputs.is_empty(), inputs.get_as_bytes(), inputs.get_batches()) == (True, None, [inputs])
    inputs.content.add("other", b"1")
    assert inputs.get_as_bytes() == b"1"
    inputs.content.add("data", b"")
    inputs.properties["content-type"] = "text/plain"
    assert inputs.get_as_bytes() == b""
    assert inputs.get_properties()["Content-Type"] == inputs.get_properties().get("Content-Type") == "text/plain"
    assert str(inputs) == "properties: {'content-type': 'text/plain'}\nother: 1\ndata: "
    with pytest.raises(KeyError):
        inputs.get_as_bytes("missing")


def test_batches_take_either_separator():
    inputs = Input()
    inputs.properties |= {"batch_size": "2", "batch_001_X": "x", "shared": "no"}
    inputs.content = PairList(["batch_000.data", "batch_001_data"], [b"a", b"b"])
    assert [(item.get_as_bytes(), item.properties) for item in inputs.get_batches()] == [(b"a", {}), (b"b", {"X": "x"})]


def test_output_encodes_json_as_djl_does():
    output = Output().add({"é": np.float32(0.5), "list": np.arange(1)}, batch_index=3).finalize(max, 1, 2)
    assert list(output.content) == [("batch_3.", '{\n  "é":0.5,\n  "list":[\n    0\n  ]\n}'.encode())]
    assert output.execute_finalize() == 2
    with pytest.raises(ValueError, match="JSON"):
        Output().add(float("nan"))


def test_the_nd_list_layout_byte_for_byte():
    expected = b"\0\0\0\1" + b"\0\4NDAR\0\0\0\3\0" + b"\0\7default\0\5INT16" + b"\0\0\0\1\0\0\0\0\0\0\0\2"
    expected += b"\0\0\0\1\0?" + b"<\0\0\0\4" + b"\1\0\2\0"
    assert np_util.to_nd_list(np.array([1, 2], ">i2")) == expected
    assert np_util.from_nd_list(expected[:-9] + b">\0\0\0\4\0\1\0\2")[0].tolist() == [1, 2]
    for cut in range(len(expected)):
        with pytest.raises(ValueError, match="not a valid NDList"):
            np_util.from_nd_list(expected[:cut])


@given(
    arrays.arrays(
        arrays.integer_dtypes() | arrays.floating_dtypes() | arrays.boolean_dtypes(),
        arrays.array_shapes(min_dims=0, min_side=0),
    )
)
def test_arrays_round_trip(array):
    for encoded in (np_util.to_nd_list([array.T, array]), np_util.to_npz([array.T, array])):
        np.testing.assert_array_equal(body(encoded).get_as_numpy()[0], array.T)


@pytest.mark.parametrize(
    ("content_type", "data", "expected"),
    [
        (None, b"", {"inputs": ""}),
        (None, b"[1]", [1]),
        ("application/json; charset=utf-8", b'\xef\xbb\xbf{"a": 1}', {"a": 1}),
        ("text/plain", b"hi", {"inputs": ["hi"]}),
        ("text/csv", b'\xef\xbb\xbf inputs \r\n"a,b"\r\n\r\nc\r\n', {"inputs": ["a,b", "c"]}),
        ("text/csv", b"question,context\nq,c", {"inputs": [{"question": "q", "context": "c"}]}),
        ("application/x-www-form-urlencoded", b"a b", {"inputs": "a b"}),
        ("audio/wav", b"\0", {"inputs": b"\0"}),
    ],
)
def test_decode(content_type, data, expected):
    assert decode(body(data), content_type) == expected


def test_decode_images_arrays_and_bad_csv():
    Image.new("RGB", (3, 2)).save(png := io.BytesIO(), "PNG")
    np.save(npy := io.BytesIO(), [1, 2])
    assert decode(body(png.getvalue()), "image/png")["inputs"].size == (3, 2)
    assert body(png.getvalue(), **{"content-type": "image/png"}).get_data().size == (3, 2)
    assert decode(body(npy.getvalue()), "application/x-npy")["inputs"][0].tolist() == [1, 2]
    assert decode(body(b"1,2\n3,4\n"), "text/csv", require_csv_headers=False).tolist() == [[1, 2], [3, 4]]
    for data, cause in ((b"a,b\n1,2", "must name a column"), (b"inputs\na,b", "has 2 fields")):
        with pytest.raises(ValueError, match=cause):
            decode(body(data), "text/csv")


def test_encode():
    encode(output := Output(), [{"a": 1, "b": "x,y"}], "text/csv")
    assert (output.content.value_at(0), output.properties) == (b'a,b\r\n1,"x,y"\r\n', {"Content-Type": "text/csv"})
    encode(output := Output(), np.ones(2), "anything/else")
    assert test_model.extract_output_as_numpy(output)[0].tolist() == [1, 1]


def test_a_sequences_cursor():
    sequence = Sequence()
    sequence.set_next_token(first := Token(1, "a"))
    sequence.set_next_token(second := Token(2, "b"), is_last_token=True)
    assert [sequence.get_next_token() for _ in range(3)] == [
        (first, 0, True, False),
        (second, 1, False, True),
        (None, 0, False, False),
    ]


def formatted(formatter, steps=(["a"], [], ["b", "c"]), **parameters):
    """The text of each step, for tokens that come unevenly."""
    request, items = Request(TextInput(7, "r", formatter, parameters, input_text="p")), []
    for texts in steps:
        for text in texts:
            request.set_next_token(text, text == "c", "length" if text == "c" else None)
        items.append(take_formatted(request))
    return [item.get("error") or item["data"] for item in items]


def test_the_built_in_formatters():
    assert formatted(_json_output_formatter) == ["", "", '{"generated_text": "abc"}']
    assert [step.count("\n") for step in formatted(_jsonlines_output_formatter)] == [1, 0, 2]
    (choice,) = json.loads(formatted(_json_chat_output_formatter)[-1])["choices"]
    assert (choice["message"], choice["finish_reason"]) == ({"role": "assistant", "content": "abc"}, "length")
    lines = list(map(json.loads, "".join(formatted(_jsonlines_chat_output_formatter)).splitlines()))
    *events, done = sse_events("".join(formatted(_sse_chat_output_formatter)))
    deltas = [{"content": "a", "role": "assistant"}, {"content": "b"}, {"content": "c"}]
    assert (
        [line["choices"][0]["delta"] for line in lines] == [event["choices"][0]["delta"] for event in events] == deltas
    )
    assert done == "[DONE]"


def test_a_legacy_formatter_is_called_for_each_token():
    def legacy(token, first_token, last_token, details, generated_text, id):
        return f"{token.text}:{first_token:d}{last_token:d}:{details.get('finish_reason')}:{generated_text}:{id} "

    assert formatted(legacy, details=True) == ["a:10:None::7 ", "", "b:00:None::7 c:01:length:abc:7 "]


def test_an_async_mode_formatter_gets_openai_objects_or_events():
    def whole(response):
        return {"text": response.choices[0].text, "tokens": response.usage.completion_tokens}

    assert formatted(whole) == ["", "", '{"text": "abc", "tokens": 3}\n']
    events = "".join(formatted(lambda chunk: chunk.strip(), stream=True)).splitlines()
    assert [json.loads(event[6:])["choices"][0]["text"] for event in events[:-1]] == ["a", "b", "c"]
    assert events[-1] == "data: [DONE]"


def test_a_formatter_written_for_three_values_is_told_what_to_change():
    def outdated(output: RequestOutput):
        token, _first, _last = output.sequences[0].get_next_token()
        return token.text

    assert "token, index, first, last = sequence.get_next_token()" in formatted(outdated, [["a"]])[0]


def test_properties():
    configs = Properties(model_dir="/m", rolling_batch="lmi-dist ", max_rolling_batch_size="4", colour="red")
    assert (configs.model_id_or_path, configs.max_rolling_batch_size, configs.colour) == ("/m", 4, "red")
    assert (configs.rolling_batch, configs.rolling_batch.value) == ("lmi-dist", "lmi-dist")
    assert Properties(model_id="a/b").rolling_batch == "disable"


def test_sessions(tmp_path, monkeypatch):
    manager, other_worker = (
        SessionManager({"sessions_path": tmp_path / "s", "sessions_expiration": "9"}) for _ in "12"
    )
    session, forgotten = manager.create_session(), manager.create_session()
    session.put("../key", {"a": 1})
    session.get_as_numpy("array", (2,), create=True)[:] = 5
    seen = other_worker.get_session(session.session_id)
    assert (seen.get("../key"), seen.get("none", 3), seen.get_as_numpy("array", (2,)).tolist()) == ({"a": 1}, 3, [5, 5])
    assert manager.get_session("") is manager.get_session("NEW_SESSION") is None
    for bad in ("..", "0" * 36):
        with pytest.raises(ValueError, match="no session"):
            manager.close_session(bad)

    monkeypatch.setattr(time, "time", lambda: forgotten.expiration_ts + 1)
    assert manager.get_session(session.session_id) is None
    assert [path.name for path in [manager.create_session().files_path]] == [
        path.name for path in (tmp_path / "s").iterdir()
    ]


def test_test_handler_runs_a_rolling_backend_in_process(tmp_path):
    code = (EXAMPLES / "rolling/model.py").read_text()
    # There is no warm-up call, so the backend is built on the first request.
    (tmp_path / "lazy.py").write_text(code.replace("inputs.is_empty()", "not backend").replace("return None", "pass"))
    (tmp_path / "serving.properties").write_text("option.tgi_compat=true")
    handler = test_model.TestHandler("lazy.py", str(tmp_path))
    texts = handler.inference_rolling_batch(
        [{"inputs": "a"}, {}, {"inputs": "b c d", "parameters": {"details": False}}]
    )
    assert (texts[2], "inputs: is required" in texts[1]) == ('[{"generated_text": "d c b"}]', True)


def test_test_handler_runs_the_built_in_module(smol_folder):
    handler = test_model.TestHandler(huggingface, str(smol_folder))
    body = {"inputs": "The capital of France is", "parameters": {"max_new_tokens": 2}}
    assert handler.inference_rolling_batch([body, body]) == dict.fromkeys([0, 1], '{"generated_text": " Paris."}')


def test_the_test_model_command(tmp_path):
    (tmp_path / "input").write_text("hi")
    (tmp_path / "model.py").write_text(
        "from djl_python import Output\n"
        "handle = lambda i: Output().add(i.get_as_string('k') + i.get_property('p'), 'out')"
    )
    command = sys.executable, "-m", "djl_python.test_model", "--input", "k=input", "--parameters", "p=!"
    assert subprocess.check_output(command, cwd=tmp_path, text=True).endswith("out: hi!\n")


def test_a_backend_with_the_signature_of_0_27():
    class Spelling(RollingBatch):
        @stop_on_any_exception
        def inference(self, input_data, parameters, adapters=None):
            self.get_new_requests(input_data, parameters, len(input_data), adapters)
            for request in self.active_requests:
                at = request.count_tokens()
                request.set_next_token(request.input_text[at] + request.adapter, at == request.parameters["last"])
            return self.postprocess_results()

        def preprocess_requests(self, requests):
            return requests

    def step(*bodies):
        inputs = create_concurrent_batch_request(bodies, [{"content-type": "application/json"}] * len(bodies))
        assert len(inputs.get_batches()[0].properties) == 1
        parsed = parse_input_with_formatter(inputs, rolling_batch=backend)
        output = rolling_batch_inference(parsed, inputs, Output(), backend)
        return [decode_encoded_output_binary(value) for value in output.content.values]

    backend, ask = Spelling(waiting_steps=None), {"inputs": "abc", "adapters": "!", "parameters": {"last": 1}}
    step(ask)
    assert [each["data"] for each in step(b"", ask | {"parameters": {"last": 9}})] == ['{"generated_text": "a!b!"}', ""]
    assert [each["code"] for each in step(b"", ask | {"parameters": {}})] == ["424", "424"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("json", {"generated_text": None, "error": "broke", "code": 400, "details": {"finish_reason": "error"}}),
        (
            "3p",
            {
                "error": {"error_code": 400, "error_msg": "broke"},
                "metering": {"inputTokenCount": 1, "outputTokenCount": 1},
            },
        ),
    ],
)
def test_a_backends_error_on_its_last_token(name, expected):
    request = Request(TextInput(input_text="a", output_formatter=name, parameters={"return_full_text": True}))
    request.request_output.prompt_tokens_details.append(Token(1, "a"))
    request.set_next_token(Token(-1, "b", error_msg="broke"), True, "error")
    reply = json.loads(request.get_next_token())
    assert ({key: reply[key] for key in expected}, reply.get("body", {}).get("generation", "ab")) == (expected, "ab")


def test_an_input_prints_its_decoded_data():
    assert str(create_numpy_request([np.ones(2)], "x")).endswith("\nx: [array([1., 1.])]")


def test_the_modules_of_other_engines():
    for path, (name, *_) in other_engines._STAND_INS.items():
        assert inspect.isclass(getattr(importlib.import_module(f"djl_python.{path}"), name))
    with pytest.raises(ImportError, match=r"Write instead: from djl_python\.huggingface import HuggingFaceService"):
        importlib.import_module("djl_python.neuron_utils.model_loader")


@pytest.mark.parametrize(
    ("code", "remedy"),
    [
        ("from transformers import AutoModelWithLMHead", "with this line: transformers<5"),
        ("import transformers; transformers.TFAutoModel", "transformers<5"),
        ("from huggingface_hub import HfFolder", "transformers<5"),
        ("import transformers; transformers.pipelines.check_task('summarization')", "transformers<5"),
        ("from djl_python.huggingface import enable_flash", "HuggingFaceService"),
        ("import deepspeed", "HuggingFaceService"),
        ("import not_installed", "has not_installed, name it in a requirements.txt"),
        ("{}['key']", "The handler failed to load.\n"),
    ],
)
def test_a_failed_load_shows_the_way_out(code, remedy):
    with pytest.raises((ImportError, AttributeError, KeyError)) as caught:
        exec(code, {})
    assert remedy in explain_failed_load(caught.value)


def test_device_map(tiny_folder):
    import transformers

    configs = HuggingFaceProperties(model_id=str(tiny_folder), device_map="auto", dtype="bf16")
    model = transformers.AutoModelForCausalLM.from_pretrained(configs.model_id_or_path, **configs.kwargs)
    assert (str(model.dtype), model.device.type) == ("torch.bfloat16", "cpu")
