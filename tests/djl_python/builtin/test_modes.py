"""Model folders as DJL's users write them around the built-in handler. One server loads each in turn."""

import shutil

import pytest
import transformers
from huggingface_hub import InferenceClient

from tests.adapters import save_adapter
from tests.support import GPT2, MINILM, SENTIMENT, SMOL, Server, in_parallel, json_lines, sse_events, write_model

FRANCE = {"inputs": "The capital of France is", "parameters": {"max_new_tokens": 2}}
PARIS = {"generated_text": " Paris."}


@pytest.fixture(scope="module")
def server():
    with Server(settings={"load_models": "NONE"}) as server:
        yield server


@pytest.fixture
def register(server, tmp_path):
    def register(code="", **properties):
        folder = write_model(tmp_path / "m", code, **{"model_id": SMOL} | properties)
        return server.http.post("/models", params={"url": str(folder)})

    yield register
    server.http.delete("/models/m")


def test_an_lmi_file_for_another_engine(server, register):
    options = {"rolling_batch": "lmi-dist", "tensor_parallel_degree": "max", "dtype": "fp16", "swap_space": "4"}
    assert register(keys={"engine": "MPI"}, entryPoint="djl_python.deepspeed", tgi_compat="True ", **options).is_success
    assert server.log.count("stands in for engine=MPI, option.rolling_batch=lmi-dist") == 1
    assert "No effect on this engine: option.swap_space\n" in server.log
    (whole,) = server.invoke(FRANCE).json()
    assert (whole["generated_text"], list(whole["details"]["tokens"][0])) == (" Paris.", ["id", "text", "logprob"])
    assert [event["token"] for event in sse_events(server.invoke(FRANCE | {"stream": True}).text)] == whole["details"][
        "tokens"
    ]


def test_an_async_file_gets_the_async_handlers_replies(server, register):
    entry_point = "djl_python.lmi_vllm.vllm_async_service"
    assert register(
        async_mode="true", rolling_batch="disable", entryPoint=entry_point, stop_sequence='["."]'
    ).is_success
    assert server.invoke(FRANCE).json() == {"generated_text": " Paris"}
    asked = FRANCE | {"parameters": {"details": True, "seed": 4, "decoder_input_details": True}}
    details = server.invoke(asked).json()["details"]
    first, last = json_lines(server.invoke(asked | {"stream": True}))
    assert (details["finish_reason"], details["seed"], details["generated_tokens"]) == ("stop", 4, 2)
    assert (len(details["prefill"]), details["tokens"][0]["logprob"] < 0) == (5, True)
    assert first == {"index": 0, "token": details["tokens"][0], "generated_text": None, "details": None}
    assert (last["generated_text"], last["details"]["input_length"]) == (" Paris", 5)
    assert (
        server.invoke(asked | {"parameters": {"details": True, "output_formatter": "json"}}).json()["details"][
            "finish_reason"
        ]
        == "stop_sequence"
    )

    chat = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "stop": "!"}
    whole, chunks = server.invoke(chat).json(), json_lines(server.invoke(chat | {"stream": True}))
    assert (whole["model"], whole["choices"][0]["finish_reason"]) == ("lmi", "stop")
    assert (
        "".join(each["choices"][0]["delta"].get("content", "") for each in chunks)
        == whole["choices"][0]["message"]["content"]
    )

    for more in ({}, {"echo": True, "n": 2}, {"logprobs": 2}, {"temperature": 1, "seed": 3}):
        body = {"prompt": "One, two,", "max_tokens": 3, "temperature": 0, "stop": "?"} | more
        ours, usual = server.invoke(body).json(), server.http.post("/v1/completions", json=body).json()
        assert (ours["object"], ours["usage"]["total_tokens"]) == ("text_completion", usual["usage"]["total_tokens"])
        assert [each["text"] for each in ours["choices"]] == [each["text"] for each in usual["choices"]]
        assert ours["choices"][0]["logprobs"] == usual["choices"][0]["logprobs"]
    chunks = json_lines(server.invoke(body | {"stream": True}))
    assert "".join(each["choices"][0]["text"] for each in chunks) == ours["choices"][0]["text"]
    assert "only /v1/completions" in server.invoke({"prompt": ["a", "b"]}).json()["error"]


def test_an_adapters_formatters_beat_the_models(server, register, tmp_path, tiny_folder):
    code = """
        from djl_python.input_parser import input_formatter
        from djl_python.output_formatter import output_formatter

        @input_formatter
        def read(payload, tokenizer=None):
            return {"prompt": payload["WHOSE"] + tokenizer.eos_token, "max_tokens": 4, "temperature": 0}

        @output_formatter
        def write(response):
            return {"WHOSE": response.choices[0].text}
    """
    plain = save_adapter(tmp_path / "m/adapters/plain", tiny_folder, std=1)
    (plain / "model.py").write_text("import a_training_library")
    write_model(shutil.copytree(plain, plain.with_name("own")), code.replace("WHOSE", "adapter"))
    assert register(
        code.replace("WHOSE", "base"), model_id=tiny_folder, enable_lora="true", async_mode="true"
    ).is_success
    header = "X-Amzn-SageMaker-Adapter-Identifier"
    adapted = server.invoke({"base": "a"}, headers={header: "plain"}).json()["base"]
    assert adapted != server.invoke({"base": "a"}).json()["base"]
    reply = server.invoke({"adapter": "a", "adapters": "own"})
    assert (reply.json(), reply.headers["content-type"]) == ({"adapter": adapted}, "application/json")
    broken = write_model(shutil.copytree(plain, tmp_path / "broken"), "input_formatter(")
    refusal = server.http.post("/models/m/adapters", params={"name": "broken", "src": str(broken)})
    assert (refusal.status_code, "model.py of the adapter 'broken'" in refusal.text) == (400, True)


def test_a_handler_for_tensorrt_llm_and_the_signatures_of_0_27(server, register):
    code = """
        from djl_python import Output
        from djl_python.tensorrt_llm import TRTLLMService

        _service = TRTLLMService()

        def handle(inputs):
            if not _service.initialized:
                _service.initialize(inputs.get_properties())
            if inputs.is_empty():
                return None
            input_data, _, parameters, _, batch = _service.parse_input(inputs)
            results = _service.rolling_batch.inference([f"The capital of {text}" for text in input_data], parameters)
            outputs = Output()
            for index in range(len(batch)):
                outputs.add(results[index], key="data", batch_index=index)
            return outputs
    """
    assert register(code, rolling_batch="trtllm", keys={"engine": "MPI"}).is_success
    assert [reply.json() for reply in in_parallel(server.invoke, [FRANCE | {"inputs": "France is"}] * 4)] == [PARIS] * 4


def test_bedrock_compat(server, register):
    assert register(bedrock_compat="true").is_success
    assert server.invoke({"prompt": FRANCE["inputs"], "max_gen_len": 2, "temperature": 0}).json() == {
        "body": {
            "generation": " Paris.",
            "prompt_token_count": 5,
            "generation_token_count": 2,
            "stop_reason": "length",
        },
        "metering": {"inputTokenCount": 5, "outputTokenCount": 2},
        "content_type": "application/json",
    }


def test_an_option_that_would_change_results_fails_the_load(register):
    reply = register(quantize="smoothquant", model_id="never/downloaded")
    assert (reply.status_code, "option.quantize='smoothquant' cannot be honoured" in reply.text) == (500, True)


def test_int8_is_refused_where_it_would_do_nothing(register):
    reply = register(quantize="int8", rolling_batch="disable")
    assert (reply.status_code, "option.quantize=int8 cannot be honoured" in reply.text) == (500, True)


def test_int8_with_guesses_says_the_same_alone_and_in_a_crowd(server, register):
    assert register(quantize="int8").is_success
    body = {"prompt": "One fish, two fish. " * 3, "max_tokens": 12, "temperature": 0, "logprobs": 1}
    alone = server.http.post("/v1/completions", json=body).json()["choices"][0]
    assert alone["text"].strip().startswith("One fish, two fish.")
    assert server.metric("SpeculatedTokens_total") >= server.metric("AcceptedSpeculatedTokens_total") > 4
    crowd = server.http.post("/v1/completions", json=body | {"prompt": [body["prompt"]] * 6}).json()["choices"]
    assert [choice["logprobs"] for choice in crowd] == [alone["logprobs"]] * 6


def test_a_template_gets_no_second_bos_and_no_way_out_of_its_sandbox(server, register, tmp_path, smol_folder):
    folder = shutil.copytree(smol_folder, tmp_path / "copy", symlinks=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, add_bos_token=True)
    tokenizer.chat_template += "{% if probe %}{{ messages.__class__.__mro__ }}{% endif %}"
    tokenizer.save_pretrained(folder)
    assert register(model_id=folder).is_success
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    ids = tokenizer.apply_chat_template(chat["messages"], add_generation_prompt=True)["input_ids"]
    for path in ("/invocations", "/v1/chat/completions"):
        assert server.http.post(path, json=chat).json()["usage"]["prompt_tokens"] == len(ids)
        assert "unsafe" in server.http.post(path, json=chat | {"chat_template_kwargs": {"probe": True}}).text
    assert (
        server.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1}).json()["usage"]["prompt_tokens"]
        == 2
    )


def test_a_formatter_changes_nothing_of_a_chat_but_its_format(server, register, tmp_path, tiny_folder):
    code = """
        from djl_python.input_parser import input_formatter

        @input_formatter
        def rename(decoded_payload, tokenizer=None):
            return decoded_payload | {"messages": [{"role": "user", "content": decoded_payload["question"]}]}
    """
    folder = shutil.copytree(tiny_folder, tmp_path / "tiny")
    (folder / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 5, "eos_token_id": 2}')
    assert register(code, model_id=folder).is_success

    def ask(**fields):
        return server.http.post("/v1/chat/completions", json={"question": "Hi"} | fields)

    greedy = ask(temperature=0).json()
    assert (ask().json()["choices"], greedy["usage"]["completion_tokens"]) == (greedy["choices"], 5)
    assert ask(top_k=0, typical_p=0.01, seed=1).json()["choices"] != ask(top_k=0, seed=1).json()["choices"]
    assert ask(logit_bias={2: 100}, min_tokens=3).json()["usage"]["completion_tokens"] == 4
    assert [len(ask(best_of=3, n=n, top_k=0).json()["choices"]) for n in (1, 2)] == [1, 2]
    *chunks, last = json_lines(ask(stream=True, stream_options={"include_usage": True}))
    assert (last["choices"], last["usage"], [each["usage"] for each in chunks]) == ([], greedy["usage"], [None] * 5)


def test_a_wrapper_with_a_legacy_formatter_and_its_own_parse_input(server, register):
    code = """
        from djl_python.huggingface import HuggingFaceService
        from djl_python.output_formatter import output_formatter

        @output_formatter
        def legacy(token, first_token, last_token, details, generated_text, id):
            if token.text == " cat":
                raise ValueError("no cats")
            return f"[{token.text}]" + generated_text

        class Service(HuggingFaceService):
            def parse_input(self, inputs):
                items = inputs.get_batches()
                bodies = [item.get_as_json() for item in items]
                return [body["text"] for body in bodies], [1] * len(items), [body["with"] for body in bodies], {}, items

        _service = Service()

        def handle(inputs):
            if not _service.initialized:
                _service.initialize(inputs.get_properties())
                print("vocabulary", len(_service.tokenizer), _service.model_config.model_type)
            return None if inputs.is_empty() else _service.inference(inputs)
    """
    assert register(code, rolling_batch="vllm").is_success
    assert "vocabulary 49152 llama" in server.log
    good, cat = (
        {"text": FRANCE["inputs"], "with": {"max_new_tokens": 2, "logit_bias": bias}} for bias in ({}, {2644: 100})
    )
    replies = in_parallel(server.invoke, [good, cat, {}])
    assert [reply.status_code for reply in replies] == [200, 424, 424]
    assert (replies[0].text, "no cats" in replies[1].text) == ("[ Paris][.] Paris.", True)
    assert server.http.post("/v1/completions", json=good).text == replies[0].text  # raw, since it declares nothing


def test_a_replaced_backend_class(server, register):
    code = """
        from djl_python import huggingface

        class Prefixed(huggingface.get_rolling_batch_class_from_str("vllm")):
            def inference(self, new_requests):
                for request in new_requests:
                    request.input_text = "The capital of " + request.input_text
                return super().inference(new_requests)

        huggingface.get_rolling_batch_class_from_str = lambda name: Prefixed
    """
    assert register(code, rolling_batch="vllm").is_success
    bodies = [FRANCE | {"inputs": "France is"}, {"parameters": 1}] * 3
    replies = in_parallel(server.invoke, bodies)
    assert [reply.json() if reply.is_success else reply.status_code for reply in replies] == [PARIS, 424] * 3


def test_a_patch_of_the_built_in_handler_gets_bytearrays(server, register):
    code = """
        from djl_python.huggingface import HuggingFaceService

        inference = HuggingFaceService.inference

        def edit_in_place(self, inputs):
            for body in inputs.get_content().get_values():
                body[:] = body.replace(b"Spain", b"France")
            return inference(self, inputs)

        HuggingFaceService.inference = edit_in_place
    """
    assert register(code, rolling_batch="vllm").is_success
    assert server.invoke(FRANCE | {"inputs": "The capital of Spain is"}).json() == PARIS


def test_async_mode_formatters_and_a_handle_that_passes_requests_on(server, register):
    code = """
        from djl_python.async_utils import create_non_stream_output
        from djl_python.input_parser import input_formatter
        from djl_python.output_formatter import output_formatter

        @input_formatter
        def read(decoded_payload, tokenizer=None, **kwargs):
            return {"inputs": decoded_payload["text"], "parameters": {"max_new_tokens": decoded_payload.get("n", 2)}}

        @output_formatter
        def write(response):
            return {"said": response.choices[0].text}

        async def handle(inputs):
            if not inputs.is_empty() and inputs.get_as_json() == "mine":
                return create_non_stream_output({"from": "model.py"})
    """
    assert register(code, async_mode="true", entryPoint="djl_python.lmi_vllm.vllm_async_service").is_success
    with server.raw_request("/invocations", {"text": "1 2 3 4 5 6", "n": 8000}):
        replies = in_parallel(server.invoke, ["mine", {"text": FRANCE["inputs"]}, {}])
    assert [reply.json() for reply in replies[:2]] == [{"from": "model.py"}, {"said": " Paris."}]
    assert replies[2].status_code == 424


def test_dynamic_batches_of_plain_generation(server, register):
    assert register(model_id=GPT2, rolling_batch="auto", keys={"batch_size": 4, "max_batch_delay": 300}).is_success
    bodies = [{"inputs": text, "parameters": {"max_new_tokens": 4}} for text in ("My dog", "In the middle of the")]
    bodies += [
        {"inputs": ["a", "b"], "parameters": {"max_new_tokens": 1}},
        {"inputs": "a", "parameters": {"max_new_tokens": -1}},
    ]
    together, alone = in_parallel(server.invoke, bodies), list(map(server.invoke, bodies))
    assert [reply.status_code for reply in together] == [200, 200, 200, 424]
    assert [reply.json() for reply in together] == [reply.json() for reply in alone]
    assert together[0].json()[0]["generated_text"].startswith("My dog")
    assert [each["generated_text"][0] for each in together[2].json()] == ["a", "b"]


def test_enable_streaming(server, register):
    assert register(enable_streaming="true").is_success
    lines = json_lines(server.invoke(FRANCE | {"inputs": [FRANCE["inputs"], "1 2 3"]}))
    assert lines == [{"outputs": [" Paris", " "]}, {"outputs": [".", "4"]}]
    with server.raw_request(
        "/invocations", {"inputs": "1 2 3", "parameters": {"min_new_tokens": 8000, "max_new_tokens": 8000}}
    ) as gone:
        gone.recv(1)
    assert server.invoke(FRANCE).is_success


@pytest.mark.thorough
def test_streaming_utils_in_a_handler_of_ones_own(server, register):
    code = """
        from transformers import AutoModelForCausalLM, AutoTokenizer
        from djl_python import Output
        from djl_python.streaming_utils import StreamingUtils

        def handle(inputs):
            global parts
            if inputs.is_empty():
                name = inputs.get_property("model_id")
                parts = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
                return None
            stream = StreamingUtils.get_stream_generator("Accelerate")
            return Output().add_stream_content(stream(*parts, [inputs.get_as_json()], "cpu"))
    """
    assert register(code, model_id=GPT2).is_success
    assert json_lines(server.invoke(" cat" * 10)) == [{"outputs": [" cat"]}] * 50


@pytest.mark.thorough
def test_a_task_from_the_architecture(server, register):
    assert register(model_id=SENTIMENT, rolling_batch="auto").is_success
    assert server.invoke({"inputs": "What a fine day"}).json()[0]["label"] == "POSITIVE"
    reply = server.http.post(
        "/invocations", content="inputs\ngood\nbad", headers={"Content-Type": "text/csv", "Accept": "text/csv"}
    )
    assert [line.split(",")[0] for line in reply.text.split()] == ["label", "POSITIVE", "NEGATIVE"]
    (expected,) = server.invoke({"inputs": "So so"}).json()
    best, other = InferenceClient(server.url).text_classification("So so")
    assert (best.label, best.score, other.score) == pytest.approx(
        (expected["label"], expected["score"], 1 - best.score), abs=1e-5
    )


@pytest.mark.thorough
def test_a_named_task_and_an_unknown_one(server, register):
    assert "option.task=juggling" in register(model_id=SENTIMENT, task="juggling").json()["message"]
    assert register(model_id=SENTIMENT, task="feature-extraction").is_success
    assert len(server.invoke({"inputs": "a"}).json()[0][0]) == 768
    assert len(server.http.post("/embed", json={"inputs": "a"}).json()[0]) == 768


def test_an_embedder_takes_int8_and_no_other_rounding(server, register):
    assert "An encoder takes int8" in register(model_id=MINILM, quantize="int4").text
    assert register(model_id=MINILM, quantize="int8").is_success
    assert len(server.http.post("/embed", json={"inputs": "a"}).json()[0]) == 384


@pytest.mark.thorough
def test_an_encoder_decoder_model(server, register, tmp_path, gpt2_folder):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=50257, **sizes)).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2_folder, pad_token="<|endoftext|>")
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "t5")
    assert register(model_id=tmp_path / "t5").is_success
    ids = model.generate(**tokenizer(FRANCE["inputs"], return_tensors="pt"), max_new_tokens=2)
    assert server.invoke(FRANCE).json() == [{"generated_text": tokenizer.decode(ids[0], skip_special_tokens=True)}]
