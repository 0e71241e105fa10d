"""Requests that ask for as much as they can: known ones by name, and random combinations of extreme fields."""

import json
from pathlib import Path
from typing import NamedTuple

CAT = 2644
MEGABYTE = 2**20
PROSE = Path(__file__).parent.with_name("paragraphs.txt").read_text()


def cats(count):
    return " cat" * count


def said(text):
    return [{"role": "user", "content": text}]


def earlier_calls(calls, values):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": json.dumps([{}] * values)}}
    return [{"role": "assistant", "tool_calls": [call] * calls}, *said("Hi")]


def many_properties(count):
    names = [f"p{number}" for number in range(count)]
    properties = {name: {"type": "null"} for name in names}
    return {"type": "object", "properties": properties, "required": names[-1:], "additionalProperties": False}


def tools(count, description=""):
    return [{"type": "function", "function": {"name": f"f{at}", "description": description}} for at in range(count)]


# Each value is the source of an expression, which is short to print and made only when it is sent.
TEXTS = "'Hi'", "cats(1000)", "cats(7900)", "'🦉' * 2000", "PROSE * 20", "' ' * 250_000", "'\\n' * 30 * MEGABYTE"
SAMPLING = {
    "seed": ["1"],
    "temperature": ["1.9"],
    "top_p": ["0.999"],
    "typical_p": ["0.5"],
    "repetition_penalty": ["1.01"],
    "frequency_penalty": ["0.01"],
    "stop": ["['a' * 1023 + chr(0x4E00 + at) for at in range(64)]"],
    "guided_regex": [r"'(\\w{1,8}\\s?){30}'", "'.*a.{12}'"],
    "guided_choice": ["[f'label {at}' for at in range(2100)]", "['a'] * 1_000_000"],
    "guided_json": ["many_properties(60)", "many_properties(2500)", "{'enum': list(range(1_000_000))}"],
    "unknown": [
        "[[]] * 500_000",
        "[[[[[[[[[[[1]]]]]]]]]]] * 90_000",
        "dict.fromkeys(map(str, range(260_000)))",
        "['x' * 55] * 1_000_000",
        "'🦉' + 'x' * 16_000_000",
        "[10**4000] * 15_000",
    ],
}
NAMED_TOKENS = {
    "logit_bias": [
        "dict.fromkeys(range(49_000), -1)",
        "{CAT: 100}",
        "{173: 100}",  # a byte that makes no character
        "{f'key{at}': 1 for at in range(260_000)}",
    ],
    "stop_token_ids": ["list(range(3000, 49_000))", "[3] * 500_000"],
    "ignore_eos": ["True"],
}
COUNTS = ["4", "32", "128"]
LENGTHS = ["1", "30", "95", "-1"]
OPENAI = SAMPLING | NAMED_TOKENS | {"n": COUNTS, "max_tokens": LENGTHS, "stream": ["True"], "min_tokens": ["1"]}
CHAT = OPENAI | {
    "messages": [
        *(f"said({text})" for text in TEXTS),
        "said('a') * 1500",
        "earlier_calls(240, 30_000)",
        "earlier_calls(8, 16_000)",
        "[{'role': 'user', 'content': [{'type': 'text', 'text': ''}] * 300_000}]",
    ],
    "logprobs": ["True"],
    "top_logprobs": ["20"],
    "tools": ["tools(100)", "tools(512, 'x' * 100_000)"],
    "tool_choice": ["'required'"],
    "chat_template_kwargs": ["{'documents': [[1]] * 500_000}"],
}
PARAMETERS = {
    "max_new_tokens": LENGTHS,
    "best_of": COUNTS,
    "do_sample": ["True"],
    "top_n_tokens": ["20"],
    "truncate": ["10"],
    **{name: ["True"] for name in ("details", "decoder_input_details", "return_full_text")},
}
# By route: its fields. The first is always sent, and those of `inputs` routes go among the `parameters`.
ROUTES = {
    "/v1/completions": {
        "prompt": [*TEXTS, "['Hi'] * 256", "[cats(1000)] * 256", "[[CAT] * 4000] * 256", "[[173] * 7900]"],
        "echo": ["True"],
        "logprobs": ["0", "20"],
        "truncate_prompt_tokens": ["10"],
    }
    | OPENAI,
    "/v1/chat/completions": {"messages": []} | CHAT,
    "/invocations": {"inputs": TEXTS} | PARAMETERS | SAMPLING | NAMED_TOKENS,
    "/invocations?chat": {"messages": []} | CHAT,
    "/generate": {"inputs": TEXTS} | PARAMETERS | SAMPLING,
    "/generate_stream": {"inputs": TEXTS} | PARAMETERS | SAMPLING,
    "/tokenize": {"prompt": [*TEXTS, "'🦉' * 260_000"], "return_token_strs": ["True"]},
    "/tokenize?spans": {"inputs": [*TEXTS, "'🦉' * 260_000"]},
    "/detokenize": {"tokens": ["[CAT] * 1_000_000", "list(range(49_000)) * 20"]},
}


class Request(NamedTuple):
    route: str
    fields: dict[str, str]

    def body(self):
        values = {name: eval(source) for name, source in self.fields.items()}
        nested = {"inputs": values.pop("inputs"), "parameters": values} if "inputs" in values else values
        return json.dumps(nested).encode()

    def changed(self, random):
        """With one field drawn anew, added or dropped."""
        choices, fields = ROUTES[self.route], dict(self.fields)
        name = random.choice(list(choices))
        fields[name] = random.choice(choices[name])
        if name != next(iter(choices)) and name in self.fields and random.random() < 0.5:
            del fields[name]
        return self._replace(fields=fields)

    def __str__(self):
        return f"{self.route} {', '.join(f'{name}={source}' for name, source in self.fields.items())}"


def draw(random):
    (route,) = random.choices(list(ROUTES), [len(fields) for fields in ROUTES.values()])
    choices = ROUTES[route]
    first, *others = choices
    names = [first, *random.sample(others, min(len(others), random.randint(2, 6)))]
    return Request(route, {name: random.choice(choices[name]) for name in names})


def known(route, **fields):
    return Request(route, fields)


# With the seconds for which each is left to run. Some need long to reach their costly part.
KNOWN = [
    (known("/v1/completions", prompt="cats(1000)", echo="True", logprobs="20", n="128"), 20),
    (known("/v1/completions", prompt="cats(1000)", echo="True", logprobs="20", n="12"), 20),
    (known("/v1/completions", prompt="'Hi'", logit_bias="{f'key{at}': 1 for at in range(500_000)}"), 10),
    (known("/v1/completions", prompt="['Hi'] * 8", stop_token_ids="list(range(49_000))", n="128", min_tokens="9"), 10),
    (known("/v1/completions", prompt="['Hi'] * 256", n="128"), 10),
    (known("/v1/completions", prompt="cats(7900)", n="128", max_tokens="200", ignore_eos="True"), 70),
    (known("/v1/completions", prompt="[cats(7900)] * 256", max_tokens="200", ignore_eos="True"), 15),
    (known("/v1/completions", prompt="[[173] * 3000]", echo="True", logprobs="20"), 20),
    (known("/v1/completions", prompt="['Hi'] * 32", guided_json="many_properties(2500)", max_tokens="99"), 10),
    (known("/v1/chat/completions", messages="earlier_calls(240, 30_000)"), 10),
    (known("/v1/chat/completions", messages="said('x' * 63 * MEGABYTE)"), 10),
    (known("/invocations", messages="earlier_calls(240, 30_000)"), 10),
    (known("/invocations", inputs="'🦉' * 2000", unknown="[10**4000] * 15_000", max_new_tokens="1"), 10),
    (
        known(
            "/invocations",
            messages="said('Hi')",
            n="128",
            logprobs="True",
            top_logprobs="20",
            max_tokens="95",
            ignore_eos="True",
        ),
        240,
    ),
    (
        known(
            "/generate",
            inputs="cats(2000)",
            best_of="128",
            do_sample="True",
            decoder_input_details="True",
            max_new_tokens="1",
        ),
        40,
    ),
]
