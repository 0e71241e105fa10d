"""How each family writes tool calls. `patterns.py` has the notation.

A row gives the reader (`call_reader.py`), the writer for earlier calls (`call_writer.py`), and the worker's grammar.
"""

from typing import NamedTuple

from protocol.chat.formats.patterns import Spellings, spellings


class JsonArguments(NamedTuple):
    """One JSON object."""


class TaggedArguments(NamedTuple):
    """Each value stands between tags. A string is raw text, so only the schema or `$is_string` tells its type."""

    before: str
    after: str
    padding: str = ""  # on both sides of a value


class LiteralArguments(NamedTuple):
    """Keys and literals, as in a programming language. JSON's literals are read too."""

    key: str
    nested_key: str  # in an object that is a value
    between: str
    raw_quote: str = ""  # around a string with no escapes. Without one, strings are Python's.


ArgumentSyntax = JsonArguments | TaggedArguments | LiteralArguments


class CallLayout(NamedTuple):
    """Calls are `opening`, then for each its `head`, arguments and `tail`, with `between` them, then `closing`."""

    head: Spellings
    tail: Spellings = ""
    opening: Spellings = ""
    between: str = ""
    closing: Spellings = ""

    @property
    def first_heads(self) -> list[str]:
        return [opening + head for opening in spellings(self.opening) for head in spellings(self.head)]

    @property
    def next_heads(self) -> list[str]:
        return [self.between + head for head in spellings(self.head)]


class ToolFormat(NamedTuple):
    layouts: tuple[CallLayout, ...]
    markers: tuple[str, ...]  # what follows one must be a call. Other calls are known only by a listed name.
    arguments: ArgumentSyntax = JsonArguments()
    signs: tuple[str, ...] = ()  # for a chat template that shows no calls: it has the format if it holds one of these
    aliases: tuple[str, ...] = ()  # other names for `option.tool_call_parser`
    endings: tuple[str, ...] = ()  # tokens that end a turn with calls
    starts_answer: bool = False  # calls with no marker count only at the start of an answer

    @property
    def patterns(self) -> list[str]:
        return [*(each for layout in self.layouts for part in layout for each in spellings(part)), *self.arguments]

    def marker_of(self, first_head: str) -> str:
        return next((marker for marker in self.markers if first_head.startswith(marker)), "")


_JSON_HEAD = '{~"name": "$name", "arguments": '
_LLAMA_HEADS = tuple(
    f'{{~{kind}"name": "$name", "{key}": '
    for kind in ("", '"type": "function", ')
    for key in ("parameters", "arguments")
)
PYTHONIC = LiteralArguments("$key=", '"$key": ', ", ")
_DEEPSEEK_OPENING, _DEEPSEEK_CLOSING = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_DSML_TAGS = "function_calls", "tool_calls", "calls"


def _json_array(opening: Spellings, closing: Spellings = "~]", tail: Spellings = "~}") -> CallLayout:
    return CallLayout(_JSON_HEAD, tail, opening, ", ", closing)


def _gemma(opening: str, closing: str, quote: str, ending: str) -> ToolFormat:
    layout, arguments = (
        CallLayout(opening + "call:$name{", "}" + closing),
        LiteralArguments("$key:", "$key:", ",~", quote),
    )
    return ToolFormat((layout,), (opening,), arguments, signs=(opening,), endings=(ending,))


# A template has the first format that reads back a call that it has rendered, or else the first whose sign it holds.
TOOL_FORMATS = {
    "qwen3_coder": ToolFormat(
        layouts=(
            CallLayout("<tool_call>\n<function=$name>", "\n</function>\n</tool_call>", between="\n"),
            CallLayout("<function=$name>", ("\n</function>\n</tool_call>", "\n</function>"), between="\n"),
        ),
        markers=("<tool_call>",),
        arguments=TaggedArguments("\n<parameter=$key>", "</parameter>", padding="\n"),
        signs=("<function=",),
        aliases=("qwen3_xml",),
    ),
    "glm45": ToolFormat(
        layouts=(CallLayout("<tool_call>$name", "\n</tool_call>", between="\n"),),
        markers=("<tool_call>",),
        arguments=TaggedArguments("\n<arg_key>$key</arg_key>\n<arg_value>", "</arg_value>"),
        signs=("<arg_key>",),
        aliases=("glm47",),
        endings=("<|observation|>",),
    ),
    "hermes": ToolFormat(
        layouts=(CallLayout(f"<tool_call>\n{_JSON_HEAD}", "~}\n</tool_call>", between="\n"),),
        markers=("<tool_call>",),
        signs=("<tool_call>",),
        aliases=("granite4",),
    ),
    "mistral": ToolFormat(
        layouts=(
            CallLayout(("[TOOL_CALLS]$name[ARGS]", "[TOOL_CALLS]$name[CALL_ID]$id[ARGS]", "[TOOL_CALLS]$name")),
            _json_array("[TOOL_CALLS]~[~", tail=("~}", ', "id": "$id"~}')),
        ),
        markers=("[TOOL_CALLS]",),
        signs=("[TOOL_CALLS]",),
    ),
    "harmony": ToolFormat(
        layouts=(
            CallLayout(
                (
                    " to=functions.$name<|channel|>commentary json<|message|>",
                    " to=functions.$name<|channel|>commentary <|constrain|>json<|message|>",
                    " to=functions.$name<|channel|>commentary<|message|>",
                    "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>",
                    "<|channel|>commentary to=functions.$name<|message|>",
                    "<|channel|>analysis to=functions.$name <|constrain|>json<|message|>",
                )
            ),
        ),
        markers=(" to=functions.", "<|channel|>commentary to=", "<|channel|>analysis to="),
        signs=("<|channel|>commentary",),
        aliases=("openai",),
        endings=("<|call|>", "<|return|>"),
    ),
    "gemma4": _gemma("<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
    "functiongemma": _gemma("<start_function_call>", "<end_function_call>", "<escape>", "<start_function_response>"),
    "deepseek_v3": ToolFormat(
        layouts=(
            CallLayout(
                "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n",
                "\n```<｜tool▁call▁end｜>",
                *(_DEEPSEEK_OPENING, "\n", _DEEPSEEK_CLOSING),
            ),
        ),
        markers=(_DEEPSEEK_OPENING,),
        signs=(_DEEPSEEK_OPENING,),
    ),
    "deepseek_v31": ToolFormat(
        layouts=(
            CallLayout(
                "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>",
                "<｜tool▁call▁end｜>",
                *(_DEEPSEEK_OPENING, "", _DEEPSEEK_CLOSING),
            ),
        ),
        markers=(_DEEPSEEK_OPENING,),
    ),
    "deepseek_v32": ToolFormat(
        layouts=(
            CallLayout(
                head='<｜DSML｜~invoke name="$name">',
                tail="\n</｜DSML｜~invoke>",
                opening=tuple(f"<｜DSML｜~{tag}>\n" for tag in _DSML_TAGS),
                between="\n",
                closing=tuple(f"\n</｜DSML｜~{tag}>" for tag in _DSML_TAGS),
            ),
        ),
        markers=("<｜DSML｜",),
        arguments=TaggedArguments('\n<｜DSML｜~parameter name="$key" string="$is_string">', "</｜DSML｜~parameter>"),
        signs=("｜DSML｜",),
        aliases=("deepseek_v4",),
    ),
    "lfm2": ToolFormat(
        layouts=(CallLayout("$name(", ")", "<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),),
        markers=("<|tool_call_start|>",),
        arguments=PYTHONIC,
        signs=("<|tool_list_start|>", "List of tools: ["),
    ),
    "olmo3": ToolFormat(
        layouts=(CallLayout("$name(", ")", "<function_calls>~", "\n", "~</function_calls>"),),
        markers=("<function_calls>",),
        arguments=PYTHONIC,
        signs=("<function_calls>",),
    ),
    "phi4_mini_json": ToolFormat(
        layouts=(_json_array("functools[~"), _json_array("<|tool_call|>[~", "~]<|/tool_call|>")),
        markers=("<|tool_call|>",),
        signs=("<|tool|>",),
    ),
    "granite": ToolFormat(
        layouts=(_json_array(("<|tool_call|>~[~", "<tool_call>~[~")),),
        markers=("<|tool_call|>", "<tool_call>"),
        signs=("<|tool_call|>", "<|start_of_role|>"),
    ),
    "llama3_json": ToolFormat(
        layouts=(CallLayout(_LLAMA_HEADS, "~}", ("", "<|python_tag|>~"), "; "),),
        markers=("<|python_tag|>",),
        signs=("<|start_header_id|>",),
        aliases=("llama4_json",),
        endings=("<|eom_id|>",),
        starts_answer=True,
    ),
    "pythonic": ToolFormat(
        layouts=(
            CallLayout("$name(", ")", "[", ", ", "]"),
            CallLayout("$name(", ")", "<|python_start|>[", ", ", "]<|python_end|>"),
        ),
        markers=("<|python_start|>",),
        arguments=PYTHONIC,
        signs=("<|header_start|>",),
        aliases=("llama4_pythonic",),
        starts_answer=True,
    ),
    "json_array": ToolFormat((_json_array("[~"),), markers=(), aliases=("xlam",), starts_answer=True),
}
TOOL_FORMAT_NAMES = {alias: name for name, row in TOOL_FORMATS.items() for alias in (name, *row.aliases)}
