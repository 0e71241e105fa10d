"""Real chat templates, tokenizers that have their markers, and what models of each family write."""

import functools
import importlib.metadata
import json
import re

import tokenizers

from protocol.chat.answer import AnswerPlan, AnswerReader
from protocol.chat.formats.calls import TOOL_FORMATS
from protocol.chat.formats.thoughts import THOUGHT_FORMATS
from protocol.chat.formats.turn_reader import Markup
from protocol.chat.openai import render_choice
from protocol.chat.tools import Function, ToolUse
from protocol.tokenizer.tokenizer import Tokenizer
from tests.support import SMOL, model_folder

TRL = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
TEMPLATES = {path.stem: path.read_text() for path in sorted(TRL.glob("*.jinja")) if "training" not in path.stem}
# trl has none of these two families. They do what matters of the real ones, which `thorough` runs.
TEMPLATES["granite3"] = (
    "{% if tools %}<|start_of_role|>tools<|end_of_role|>{{ tools | tojson }}<|end_of_text|>{% endif %}"
    "{% for each in messages %}<|start_of_role|>{{ each.role }}<|end_of_role|>{{ each.content }}<|end_of_text|>"
    "{% endfor %}{% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"
)
TEMPLATES["smollm3"] = (
    "<|im_start|>system\n{{ messages[0].content if messages[0].role == 'system' }}"
    "{% if xml_tools %}{{ xml_tools | string }} Call them in <tool_call> tags.{% endif %}<|im_end|>"
    "{% set off = '<think>\n\n</think>\n' if enable_thinking is false else '' %}"
    "{% for each in messages if each.role != 'system' %}<|im_start|>{{ each.role | replace('tool', 'user') }}\n"
    "{{ off if each.role == 'assistant' }}{{ each.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ off }}{% endif %}"
)

EOS = "<|im_end|>"
_PATTERNS = " ".join(each for rows in (TOOL_FORMATS, THOUGHT_FORMATS) for row in rows.values() for each in row.patterns)
_SHAPES = r"<[|｜][^<>~]*[|｜]>|<\|\w+>|<\w+\|>|\[/?[A-Z_]+\]|｜DSML｜"
MARKERS = sorted(set(re.findall(rf"{_SHAPES}|</?(?:tool_call|think|arg_\w+|escape|\w+_function_call)>", _PATTERNS)))


def with_markers(backend, has_markers=True):
    backend.add_special_tokens([EOS, *MARKERS] if has_markers else [EOS])
    return Tokenizer(backend.to_str().encode())


@functools.cache
def real_tokenizer(has_markers):
    """SmolLM2's, whose tokens span the borders of markers that are text."""
    return with_markers(tokenizers.Tokenizer.from_file(str(model_folder(SMOL) / "tokenizer.json")), has_markers)


def read_answer(tokenizer, ids, markup, tools, finish_reason="eos_token", at_once=False, **plan):
    """Its thought, its text, its calls as (name, arguments), and why it ended."""
    use = ToolUse({name: Function(name=name, parameters=schema) for name, schema in tools.items()}) if tools else None
    reader = AnswerReader(
        AnswerPlan(markup.with_tokens(tokenizer.control), use, thought_fields=("thought",), **plan), ""
    )
    stream = tokenizers.decoders.DecodeStream(skip_special_tokens=False)
    texts = [stream.step(tokenizer._backend, token) or "" for token in ids]
    # A stop string that may be coming holds back the text of any number of tokens.
    events = [
        event
        for text, token in zip(texts, ids, strict=True)
        for event in reader.push("" if at_once else text, None, token)
    ]
    choice = render_choice(events + reader.push("".join(texts) * at_once, finish_reason), False, ("thought",))
    said = choice["message"]
    calls = [(each["function"]["name"], each["function"]["arguments"]) for each in said.get("tool_calls", [])]
    return said.get("thought", ""), said["content"] or "", calls, choice["finish_reason"]


TOOLS = {
    "edit": {
        "properties": {
            "text": {"type": "string"},
            "line": {"type": "integer"},
            "flags": {"type": "array"},
            "force": {"type": "boolean"},
        },
        "required": ["text"],
    },
    "edit_all": {"properties": {}},
}
_CODE = '    x = "007" }\n'
_JSON = json.dumps({"text": _CODE, "line": 1})
EDIT, ALL = ("edit", _JSON), ("edit_all", "{}")
_CALL, _OTHER = (f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in (EDIT, ALL))
_XML = f"<function=edit>\n<parameter=text>\n{_CODE}\n</parameter>\n<parameter=line>\n1\n</parameter>\n</function>"
_PYTHON = f"edit(text={_CODE!r}, line=1)"
_FLAGGED = ("edit", '{"force": true, "flags": [null, {"k": "v"}], "text": "007"}')


def _case(tool_format, answer, text, *calls, thought_format="", thought="", is_open=False):
    return Markup(tool_format, thought_format, is_open), answer, (thought, text, list(calls))


def _thinking(answer, thought, text, *calls, form="think", tools="qwen3_coder", is_open=False):
    return _case(tools, answer, text, *calls, thought_format=form, thought=thought, is_open=is_open)


def _dsml(space, tag):
    parameter = f'\n<｜DSML｜{space}parameter name="%s" string="%s">%s</｜DSML｜{space}parameter>'
    call = f'\n<｜DSML｜{space}invoke name="%s">%s\n</｜DSML｜{space}invoke>'
    first = call % ("edit", parameter % ("text", "true", _CODE) + parameter % ("line", "false", 1))
    return f"So.\n\n<｜DSML｜{space}{tag}>{first}{call % ('edit_all', '')}\n</｜DSML｜{space}{tag}>"


# Each is an answer's markup, its text, and what it means. All of them obey the grammar.
CASES = [
    _case("hermes", f"<tool_call>\n{_CALL}\n</tool_call>\n<tool_call>{_OTHER}</tool_call>", "", EDIT, ALL),
    _case("hermes", f"Let me see.\n<tool_call>\n{_CALL}\n</tool_call> Done.", "Let me see.Done.", EDIT),
    _case("hermes", '<tool_call>{"name":"edit","arguments":{"text":"a"}}</tool_call>', "", ("edit", '{"text":"a"}')),
    _case(
        "qwen3_coder",
        f"<tool_call>\n{_XML}\n</tool_call>\n<tool_call>\n<function=edit_all>\n</function>\n</tool_call>",
        "",
        EDIT,
        ALL,
    ),
    _case("qwen3_coder", f"I will.\n\n{_XML}\n</tool_call>", "I will.", EDIT),
    _case("qwen3_coder", "Write <function=other> there.", "Write <function=other> there."),
    _case(
        "qwen3_coder",
        "<tool_call>\n<function=edit>\n<parameter=force>\nTrue\n</parameter>\n<parameter=flags>\n[None, {\"k\": 'v'}]\n"
        "</parameter>\n<parameter=text>\n007\n</parameter>\n</function>\n</tool_call>",
        "",
        _FLAGGED,
    ),
    *(
        _case(
            "glm45",
            f"<tool_call>edit{gap}<arg_key>text</arg_key>{gap}<arg_value>{_CODE}</arg_value>{gap}<arg_key>line</arg_key>"
            f"{gap}<arg_value>1</arg_value>{gap}</tool_call>{gap}<tool_call>edit_all{gap}</tool_call>",
            *("", EDIT, ALL),
        )
        for gap in ("", "\n")
    ),
    _case("llama3_json", _CALL.replace('"arguments"', '"parameters"'), "", EDIT),
    _case(
        "llama3_json",
        f'<|python_tag|>{_CALL}; {{"type": "function", "name": "edit_all", "parameters": {{}}}}',
        "",
        EDIT,
        ALL,
    ),
    _case("llama3_json", '{"name": "Ada", "parameters": {}}', '{"name": "Ada", "parameters": {}}'),
    _case("llama3_json", f"As in {_CALL}", f"As in {_CALL}"),
    _case("pythonic", f"[{_PYTHON}, edit_all()]", "", EDIT, ALL),
    _case("pythonic", "[1] edit_all() [edit_all()]", "[1] edit_all() [edit_all()]"),
    _case("lfm2", f"So.<|tool_call_start|>[{_PYTHON}, edit_all()]<|tool_call_end|>", "So.", EDIT, ALL),
    _case(
        "olmo3",
        '<function_calls>edit(force=true, flags=[null, {"k": "v"}], text="007")\nedit_all()</function_calls>',
        "",
        _FLAGGED,
        ALL,
    ),
    _case("mistral", f'[TOOL_CALLS] [{_CALL[:-1]}, "id": "abcdefghi"}}, {_OTHER}]', "", EDIT, ALL),
    _case(
        "mistral",
        f"Sure.[TOOL_CALLS]edit[ARGS]{_JSON}[TOOL_CALLS]edit_all[CALL_ID]abcdefghi[ARGS]{{}}",
        "Sure.",
        EDIT,
        ALL,
    ),
    *(_case("granite", f"{marker}[{_CALL}, {_OTHER}]", "", EDIT, ALL) for marker in ("<|tool_call|>", "<tool_call>")),
    _case("phi4_mini_json", f"functools[{_CALL}, {_OTHER}]", "", EDIT, ALL),
    _case("phi4_mini_json", "import functools[0]", "import functools[0]"),
    _case(
        "gemma4",
        '<|tool_call>call:edit{force:true,flags:[null,{k:<|"|>v<|"|>}],text:<|"|>007<|"|>}<tool_call|>'
        "<|tool_call>call:edit_all{}<tool_call|>",
        *("", _FLAGGED, ALL),
    ),
    _case(
        "functiongemma",
        f"<start_function_call>call:edit{{text:<escape>{_CODE}<escape>,line:1}}<end_function_call>",
        "",
        EDIT,
    ),
    _case(
        "deepseek_v3",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>edit\n```json\n{_JSON}\n```<｜tool▁call▁end｜>"
        "<｜tool▁calls▁end｜>",
        *("", EDIT),
    ),
    _case(
        "deepseek_v31",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>edit<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        "",
        EDIT,
    ),
    *(_case("deepseek_v32", _dsml(*each), "So.", EDIT, ALL) for each in (("", "function_calls"), (" ", "calls"))),
    _case("json_array", f"[{_CALL}, {_OTHER}]", "", EDIT, ALL),
    _thinking("<think>\nHm.\n\nSo.\n</think>\n\n    code </think>", "Hm.\n\nSo.", "    code </think>"),
    _thinking("\n<think>Hm.</think>\nYes.", "Hm.", "Yes."),
    _thinking("Yes, <b>.", "", "Yes, <b>."),
    _thinking("Hm.\n</think>\n\nYes.", "Hm.", "Yes.", is_open=True),
    _thinking(f"Hm.\n<tool_call>\n{_XML}\n</tool_call>", "Hm.", "", EDIT, is_open=True),
    _thinking(
        f"<think>Say <tool_call>\n{_XML}\n</tool_call>?</think>No.", f"Say <tool_call>\n{_XML}\n</tool_call>?", "No."
    ),
    _thinking(f"<think>Use <tool_call>.</think>\n\n<tool_call>\n{_XML}\n</tool_call>", "Use <tool_call>.", "", EDIT),
    _thinking(f"[THINK]Hm.[/THINK][TOOL_CALLS]edit[ARGS]{_JSON}", "Hm.", "", EDIT, form="mistral", tools="mistral"),
    _thinking("<|channel>thought\nHm.\n<channel|>Yes.", "Hm.", "Yes.", form="gemma4", tools="gemma4"),
    _thinking(
        "Here's my thought process: Hm.\nHere is my response: Yes.", "Hm.", "Yes.", form="granite", tools="granite"
    ),
    _thinking(
        "<think>Hm.</think><response>a</response>b</response>",
        "Hm.",
        "a</response>b",
        form="granite33",
        tools="granite",
    ),
    *(
        _thinking(
            f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{rest}",
            "Hm.",
            *meaning,
            form="harmony",
            tools="harmony",
        )
        for rest, *meaning in (
            ("<|channel|>final<|message|>Yes.", "Yes."),
            (f" to=functions.edit<|channel|>commentary json<|message|>{_JSON}", "", EDIT),
            (
                "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
                f"<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{_JSON}",
                *("Wait.", EDIT),
            ),
        )
    ),
]
