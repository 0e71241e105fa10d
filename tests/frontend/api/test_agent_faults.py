"""What must hold for agents in every dialect, and the faults that their users have met on other servers."""

import json
import uuid

import jsonschema
import pytest

from protocol.chat.openai import openai_reason
from tests.scripted import ARGUMENTS, CALL, CODE, CONTEXT, EDIT, THOUGHT, call_of, holding, named_events, say, user
from tests.support import in_parallel, json_lines, sse_events, wait_until

TOOLS = [{"type": "function", "function": {"name": "edit", "parameters": EDIT}}]
OK = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "ok", "schema": OK}}}


def bodies(text):
    """The same streamed request, by its route."""
    messages, common = [{"role": "user", "content": text}], {"model": "scripted", "stream": True}
    return {
        "/v1/chat/completions": common | {"messages": messages, "tools": TOOLS, "max_tokens": 32_000},
        "/v1/responses": common | {"input": messages, "tools": [TOOLS[0]["function"] | {"type": "function"}]},
        "/v1/messages": common
        | {"messages": messages, "tools": [{"name": "edit", "input_schema": EDIT}], "max_tokens": 32_000}
        | {"thinking": {"type": "adaptive"}},
        "/api/chat": common | {"messages": messages, "tools": TOOLS, "options": {"num_predict": 32_000}},
    }


def chat(server, script, **fields):
    """Its thought, its text, its calls' arguments and why it ended: the same whole, streamed and on DJL's route."""
    body = {"model": "scripted", "messages": user(script), "seed": 0, "max_tokens": 300} | fields
    whole = server.openai.chat.completions.create(model="", messages=[], extra_body=body)
    with server.openai.chat.completions.stream(model="", messages=[], extra_body=body) as stream:
        list(stream)
        replies = whole.to_dict(), stream.current_completion_snapshot.to_dict()
    said = []
    for reply in (*replies, server.http.post("/invocations?model_name=scripted", json=body).json()):
        message, reason = reply["choices"][0]["message"], reply["choices"][0]["finish_reason"]
        assert message.get("reasoning") == message.get("reasoning_content")
        calls = [each["function"]["arguments"] for each in message.get("tool_calls") or ()]
        said.append((message.get("reasoning", ""), message.get("content") or "", calls, openai_reason(reason)))
    assert said[0] == said[1] == said[2]
    return said[0]


def test_a_thought_is_split_from_the_answer_and_counted(scripted):
    assert chat(scripted, f"{THOUGHT}Yes.") == ("Hm, é🦉.", "Yes.", [], "stop")
    assert chat(scripted, f"{THOUGHT}Yes.", include_reasoning=False) == ("", "Yes.", [], "stop")
    assert chat(scripted, "Yes.", reasoning_effort="none") == ("", "Yes.", [], "stop")
    assert chat(scripted, "One two three", max_tokens=2) == ("One two", "", [], "length")
    assert chat(scripted, "Hm</think>Yes, or no.", stop=["</think>No", " or"]) == ("Hm", "Yes,", [], "stop")
    usage = scripted.openai.chat.completions.create(model="scripted", messages=user("One two</think>Yes")).usage
    assert (usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens) == (5, 2)
    raw = {"model": "scripted", "prompt": say("a</think>b"), "extra_body": {"skip_special_tokens": False}}
    assert scripted.openai.completions.create(**raw).choices[0].text == "a</think>b"


def test_a_budget_ends_the_thought_although_its_tokens_are_guessed(scripted):
    accepted = scripted.metric("AcceptedSpeculatedTokens_total")
    assert chat(scripted, "go on " * 20, thinking_token_budget=30)[:2] == (
        "go" + " on go" * 14 + " on",
        "on" + " go on" * 4 + " ",
    )
    assert scripted.metric("AcceptedSpeculatedTokens_total") > accepted


@pytest.mark.parametrize(
    ("script", "thought", "text", "arguments"),
    [
        pytest.param(THOUGHT + call_of("edit", text=CODE), "Hm, é🦉.", "", {"text": CODE}, id="indentation stays"),
        pytest.param(f"</think>{call_of('edit', text='007')}", "", "", {"text": "007"}, id="digits stay a string"),
        pytest.param(f"Hm.\n{CALL}", "Hm.", "", ARGUMENTS, id="the thought is never closed"),
        pytest.param(f"</think>I will.\n{CALL[12:]}", "", "I will.", ARGUMENTS, id="no opening marker"),
        pytest.param(f"</think>{CALL}", "", "", ARGUMENTS, id="parameters in another order"),
        pytest.param(f"As {CALL}?</think>No.", f"As {CALL}?", "No.", None, id="a call that is only thought of"),
    ],
)
def test_calls_are_read_exactly(scripted, script, thought, text, arguments):
    calls, reason = ([json.dumps(arguments)], "tool_calls") if arguments else ([], "stop")
    assert chat(scripted, script, tools=TOOLS) == (thought, text, calls, reason)


def test_arguments_stream_as_they_come_and_none_leaves_a_call_as_text(scripted):
    asked = {"model": "scripted", "messages": user(f"</think>{CALL}"), "tools": TOOLS}
    with scripted.openai.chat.completions.stream(**asked) as stream:
        assert sum(event.type == "tool_calls.function.arguments.delta" for event in stream) > 4
    assert scripted.openai.chat.completions.create(**asked, tool_choice="none").choices[0].message.content == CALL


def test_with_auto_no_call_names_another_tool_or_breaks_its_schema(scripted):
    bounded = EDIT | {"properties": {"text": {"enum": ["a", "b"]}}}
    tools = [{"function": {"name": "edit", "parameters": bounded}}]
    for script in (call_of("erase", text="a"), call_of("edit", text="c"), call_of("edit")):
        _, _, (arguments,), reason = chat(scripted, f"</think>{script}", tools=tools, parallel_tool_calls=False)
        jsonschema.validate(json.loads(arguments), bounded)
        assert reason == "tool_calls"


def test_required_allows_a_thought_and_several_calls_but_no_padding(scripted):
    asked = {"tools": TOOLS, "tool_choice": "required"}
    assert chat(scripted, f"{THOUGHT}{CALL}\n{CALL}", **asked) == (
        "Hm, é🦉.",
        "",
        [json.dumps(ARGUMENTS)] * 2,
        "tool_calls",
    )
    tools = [{"function": {"name": "nap"}}]
    padded = chat(scripted, "</think>" + "\t \n" * 99, tools=tools, tool_choice="required", parallel_tool_calls=False)
    assert padded == ("", "", ["{}"], "tool_calls")


def test_a_call_that_the_limit_cuts_is_not_passed_off_as_whole_and_can_come_back(scripted):
    script = "</think>" + call_of("edit", text="word " * 50)
    _, _, (cut,), reason = chat(scripted, script, tools=TOOLS, max_tokens=30)
    assert (cut.startswith('{"text": "word word'), reason) == (True, "length")
    limits = {"stream": False, "max_tokens": 30, "max_output_tokens": 30, "options": {"num_predict": 30}}
    _, response, message, line = (
        scripted.http.post(path, json=body | limits).json() for path, body in bodies(say(script)).items()
    )
    assert (response["status"], [item["status"] for item in response["output"]]) == ("incomplete", ["incomplete"])
    assert (message["stop_reason"], message["content"]) == ("max_tokens", [{"type": "text", "text": ""}])
    assert (line["done_reason"], "tool_calls" in line["message"]) == ("length", False)

    turn = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "edit", "arguments": cut}}]}
    history = [*user(script), turn, {"role": "tool", "tool_call_id": "a", "content": say("</think>Sorry.")}]
    assert chat(scripted, "", messages=history, tools=TOOLS)[1] == "Sorry."
    again = {"model": "scripted", "previous_response_id": response["id"], "input": say("</think>Sorry.")}
    assert scripted.openai.responses.create(**again).output_text == "Sorry."


def test_a_schema_binds_only_after_the_thought_even_among_guessed_tokens(scripted):
    assert chat(scripted, f'{THOUGHT}{{"ok": true}}', **SCHEMA) == ("Hm, é🦉.", '{"ok": true}', [], "stop")
    escape = "a b c d e f g h</think>Not JSON at all"
    drafted = scripted.metric("SpeculatedTokens_total")
    messages = [{"role": "user", "content": f"{say(escape)}\n{escape}\n{escape}"}]
    thought, text, *_ = chat(scripted, "", messages=messages, **SCHEMA)
    jsonschema.validate(json.loads(text), OK)
    assert (thought, scripted.metric("SpeculatedTokens_total") > drafted) == ("a b c d e f g h", True)


def test_tools_beside_a_schema_leave_both_ways_open(scripted):
    assert chat(scripted, f"</think>{CALL}", tools=TOOLS, **SCHEMA)[2] == [json.dumps(ARGUMENTS)]
    assert chat(scripted, '</think>{"ok": false}', tools=TOOLS, **SCHEMA)[1:3] == ('{"ok": false}', [])


def test_only_a_strict_tool_is_refused_for_its_schema(scripted):
    odd = {"name": "odd", "parameters": {"properties": {"a": {"type": "string", "pattern": "(?=a)a"}}}}
    assert chat(scripted, f"</think>{CALL}", tools=[*TOOLS, {"function": odd}])[3] == "tool_calls"
    body = {"model": "scripted", "messages": user(""), "tools": [{"function": odd | {"strict": True}}]}
    reply = scripted.http.post("/v1/chat/completions", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "tools")


def test_each_turn_of_a_loop_finds_all_before_it_in_the_cache(scripted):
    """As Claude Code sends it: with a billing line that changes, and a system message after each result."""
    messages, before = [{"role": "user", "content": f"{uuid.uuid4()} {say(THOUGHT + CALL)}"}], 0
    for turn in range(3):
        system = [f"x-anthropic-billing-header: cc_version=2; cch={turn}f00;", "Be careful."]
        asked = bodies("")["/v1/messages"] | {"messages": messages, "stream": False}
        reply = scripted.http.post(
            "/v1/messages", json=asked | {"system": [{"type": "text", "text": each} for each in system]}
        ).json()
        usage, call = reply["usage"], reply["content"][-1]
        assert usage["cache_read_input_tokens"] >= before - 32
        before = usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["output_tokens"]
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": "Done."}
        messages += [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": [result]}]
        messages.append({"role": "system", "content": f"<total_tokens>{before}</total_tokens>"})


def test_a_large_max_tokens_is_clamped_and_a_real_overflow_is_recognised(scripted):
    for path, body in bodies(say("</think>Yes.")).items():
        assert "Yes" in scripted.http.post(path, json=body | {"max_output_tokens": 32_000}).raise_for_status().text
    long = bodies("word " * CONTEXT)
    replies = {path: scripted.http.post(path, json=body | {"stream": False}) for path, body in long.items()}
    assert all(each.status_code == 400 and "prompt is too long: " in each.text for each in replies.values())
    assert {replies[path].json()["error"]["code"] for path in list(long)[:2]} == {"context_length_exceeded"}
    count = scripted.http.post("/v1/messages/count_tokens", json=long["/v1/messages"]).json()["input_tokens"]
    assert (
        replies["/v1/messages"].json()["error"]["message"]
        == f"prompt is too long: {count} tokens > {CONTEXT - 1} maximum"
    )
    created, failed = named_events(scripted.http.post("/v1/responses", json=long["/v1/responses"]).text)
    assert (created["type"], failed["response"]["error"]["code"]) == ("response.created", "context_length_exceeded")


def test_a_long_prefill_shows_signs_of_life(scripted):
    signs = {
        "/v1/chat/completions": ":\n\n",
        "/v1/responses": "in_progress",
        "/v1/messages": "ping",
        "/api/chat": '"content":""',
    }
    asked, seen = bodies(say("⏸</think>Yes.")), []

    def read(path):
        with scripted.http.stream("POST", path, json=asked[path]) as reply:
            pieces, text = reply.iter_text(), ""
            while text.count(signs[path]) < 2:
                text += next(pieces)
            seen.append(path)
            return text + "".join(pieces)

    def release():
        with holding(scripted):
            wait_until(lambda: len(seen) == len(signs))

    (scripted.folder / "hold").touch()
    _, *texts = in_parallel(lambda path: read(path) if path else release(), [None, *signs])
    assert sse_events(texts[0].replace(":\n\n", ""))[-1] == "[DONE]"
    assert [event["type"] for event in named_events(texts[1])][:3] == [
        "response.created",
        *["response.in_progress"] * 2,
    ]
    assert [event["type"] for event in named_events(texts[2])][:2] == ["message_start", "ping"]
    assert "".join(json.loads(line)["message"]["content"] for line in texts[3].splitlines()) == "Yes."


def test_a_stream_in_the_middle_of_a_call_outlives_its_worker(scripted):
    script = THOUGHT + CALL.replace("x = 1", "x⏸ = 1")
    asked, seen = bodies(say(script)), []

    def read(path, marker=None):
        with scripted.http.stream("POST", path, json=asked[path], headers={"x-request-id": "same"}) as reply:
            pieces, text = reply.iter_text(), ""
            while marker and marker not in text:
                text += next(pieces)
            seen.append(path)
            return (text + "".join(pieces)).replace('event: ping\ndata: {"type":"ping"}\n\n', "")

    def kill():
        with holding(scripted):
            wait_until(lambda: len(seen) == 4)
            (worker,) = [each for each in scripted.workers if each.cwd() == str(scripted.folder)]
            worker.kill()

    read("/v1/messages")  # so that both later runs find the prompt in the cache
    undisturbed, restarts = read("/v1/messages"), scripted.metric("WorkerRestarts_total")
    (scripted.folder / "hold").touch()
    _, message, response = in_parallel(
        lambda path: read(path, "line") if path else kill(), [None, "/v1/messages", "/v1/responses"]
    )
    assert message == undisturbed
    assert json.loads(named_events(response)[-1]["response"]["output"][-1]["arguments"]) == ARGUMENTS
    assert scripted.metric("WorkerRestarts_total") == restarts + 1


@pytest.mark.parametrize("path", list(bodies(""))[1:])
def test_keys_cancelling_and_metrics(scripted, path):
    body = bodies(say("Hm, so.⏸" + " on" * 400))[path]
    assert scripted.http.post(path, json=body, headers={"authorization": "Bearer wrong"}).status_code == 401
    tokens = scripted.metric("OutputTokens_sum")
    with holding(scripted), scripted.http.stream("POST", path, json=body) as reply:
        next(each for each in reply.iter_text() if '"H"' in each)
    wait_until(scripted.is_at_rest)
    assert 0 < scripted.metric("OutputTokens_sum") - tokens < 400


def test_what_we_lack_is_404_in_the_dialects_own_shape(scripted):
    anthropic, ollama, responses = (
        scripted.http.post(path, json={}) for path in ("/v1/messages/batches", "/api/create", "/v1/responses/a/b")
    )
    assert {each.status_code for each in (anthropic, ollama, responses)} == {404}
    assert anthropic.json()["error"]["type"] == "not_found_error"
    assert ("/api/create" in ollama.json()["error"], responses.json()["error"]["type"]) == (
        True,
        "invalid_request_error",
    )


def test_every_reply_and_event_is_as_documented(scripted):
    document = scripted.http.get("/openapi.json").json()
    for path, body in bodies(say(f"{THOUGHT}So.\n\n{CALL}")).items():
        operation = document["paths"][path]["post"]
        for is_streamed in (True, False):
            reply = scripted.http.post(path, json=body | {"stream": is_streamed})
            described = operation["responses"]["2XX"]["content"][reply.headers["content-type"]]
            read = (
                json_lines
                if path == "/api/chat"
                else lambda each: [
                    json.loads(line[6:]) for line in each.text.splitlines() if line.startswith("data: {")
                ]
            )
            pairs = [(body, operation["requestBody"]["content"]["application/json"]["schema"])]
            pairs += (
                [(each, described["x-event-data"]) for each in read(reply)]
                if is_streamed
                else [(reply.json(), described["schema"])]
            )
            assert len(pairs) > 1
            for value, schema in pairs:
                jsonschema.Draft202012Validator(schema | {"components": document["components"]}).validate(value)
