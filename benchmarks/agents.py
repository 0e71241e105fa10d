"""What an agent's turn costs beyond its own tokens, and what a tool grammar costs while decoding.

    .venv/bin/python -m benchmarks.agents [KEY=VALUE ...]

The arguments are settings of the server, which runs granite-4.0-350m at int8. Run it on an idle machine.
"""

import itertools
import json
import statistics
import sys
import time

from tests.support import GRANITE, ROOT, Server

ROUNDS = 7
WORDS = (ROOT / "benchmarks" / "paragraphs.txt").read_text().split()
TEXT = {"type": "string", "description": "What it is for"}
SCHEMA = {
    "type": "object",
    "properties": {"path": TEXT, "text": TEXT, "line": {"type": "integer"}},
    "required": ["text"],
}
VERBS, THINGS = (
    ("read", "write", "list", "find", "move"),
    ("file", "note", "issue", "test", "page", "row", "job", "tag"),
)
TOOLS = [
    {"name": f"{verb}_{thing}", "description": f"Use this to {verb} a {thing}.", "parameters": SCHEMA}
    for verb, thing in itertools.product(VERBS, THINGS)
]
CHAT_TOOLS = [{"type": "function", "function": tool} for tool in TOOLS]
TASKS = {
    "a call that copies a text": f"Write this text to a file, word for word: {' '.join(WORDS[:150])}",
    "a call with a new text": "Write a note with a long story about a lighthouse keeper as its text.",
    "an answer in prose": "Without any tool, explain at length how tides work.",
}


def words(start, count):
    return " ".join(itertools.islice(itertools.cycle(WORDS), start, start + count))


def second_turn(path, history, result):
    """The body in each dialect, for one token."""
    user, arguments = {"role": "user", "content": history}, {"text": "a"}
    if path == "/v1/responses":
        call = {"type": "function_call", "call_id": "a", "name": "read_file", "arguments": json.dumps(arguments)}
        items = [user, call, {"type": "function_call_output", "call_id": "a", "output": result}]
        return {"input": items, "tools": [{"type": "function"} | tool for tool in TOOLS], "max_output_tokens": 1}
    if path == "/v1/messages":
        call = {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "read_file", "input": arguments}],
        }
        answer = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": result}]}
        tools = [{"name": each["name"], "description": each["description"], "input_schema": SCHEMA} for each in TOOLS]
        return {"messages": [user, call, answer], "tools": tools, "max_tokens": 1}
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "read_file", "arguments": arguments}}]}
    messages = [user, call, {"role": "tool", "tool_call_id": "a", "content": result}]
    return {"messages": messages, "tools": CHAT_TOOLS, "max_tokens": 1, "options": {"num_predict": 1}, "stream": False}


def measure_turns(server):
    """The prefill of one token is the slope between a short result and a long one, which no fixed cost affects."""
    history, starts = words(0, 3700), itertools.count(1)

    def turn(path, count):
        body, start = second_turn(path, history, f"{next(starts)} {words(0, count)}"), time.perf_counter()
        reply = server.http.post(path, json=body, timeout=600).raise_for_status().json()
        return time.perf_counter() - start, reply

    def tokens(count):
        return turn("/v1/chat/completions", count)[1]["usage"]["prompt_tokens"]

    known, short, long = map(tokens, (0, 20, 220))
    print(f"History of {known} tokens, with {len(TOOLS)} tools; a result adds {short - known}")
    for path in ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"):
        rounds = [(turn(path, 20)[0], turn(path, 220)[0]) for _ in range(ROUNDS)]
        quick, slow = map(statistics.median, zip(*rounds, strict=True))
        own = (slow - quick) / (long - short) * (short - known)
        print(f"{path}: first token after {quick:.3f} s, which is {quick - own:.3f} s more than the result's prefill")


def decode(server, path, body):
    """Its tokens, and how many come in a second after the first."""
    times, pieces = [], []
    with server.http.stream("POST", path, json=body | {"stream": True, "temperature": 0, "max_tokens": 200}) as reply:
        for line in reply.iter_lines():
            if line.startswith("data: {") and (found := json.loads(line[6:])["choices"][0]["logprobs"]):
                new = found.get("tokens") or [each["token"] for each in found.get("content", ())]
                pieces += new
                times += [time.perf_counter()] * len(new)
    return pieces, (len(times) - 1) / (times[-1] - times[0])


def measure_decoding(server):
    """A completion of the chat's own prompt has no grammar."""
    for name, task in TASKS.items():
        chat = {"messages": [{"role": "user", "content": task}], "tools": CHAT_TOOLS, "logprobs": True}
        plain = {"prompt": server.http.post("/tokenize", json=chat).json()["tokens"], "logprobs": 0}
        rounds = [
            (decode(server, "/v1/chat/completions", chat), decode(server, "/v1/completions", plain))
            for _ in range(ROUNDS)
        ]
        ratios, (bound, free) = sorted(ours[1] / peer[1] for ours, peer in rounds), rounds[0]
        same = "the same" if bound[0] == free[0] else f"against {len(free[0])} other"
        spread = f"{statistics.median(ratios):.3f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"{name}: {spread} of the speed without a grammar; {len(bound[0])} tokens, {same}")


if __name__ == "__main__":
    with Server(
        GRANITE, settings={"option.quantize": "int8"} | dict(each.split("=", 1) for each in sys.argv[1:])
    ) as served:
        measure_turns(served)
        measure_decoding(served)
