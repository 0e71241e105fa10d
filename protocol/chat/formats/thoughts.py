"""How each family marks its reasoning. `patterns.py` has the notation."""

from typing import NamedTuple


class ThoughtFormat(NamedTuple):
    opening: tuple[str, ...]
    closing: tuple[str, ...]
    signs: tuple[str, ...]  # a chat template that holds one of these texts uses the format
    aliases: tuple[str, ...] = ()  # other names for `option.reasoning_parser`
    answer_opening: tuple[str, ...] = ()  # what stands around the answer, and is no part of it
    answer_closing: tuple[str, ...] = ()
    has_channels: bool = False  # thoughts and texts are messages, of which an answer may have any number

    @property
    def patterns(self) -> tuple[str, ...]:
        return *self.opening, *self.closing, *self.answer_opening, *self.answer_closing


_NEXT_MESSAGE = "<|end|><|start|>assistant"

# A template has the first format whose sign it holds.
THOUGHT_FORMATS = {
    "harmony": ThoughtFormat(
        opening=("<|channel|>analysis<|message|>",),
        closing=(_NEXT_MESSAGE,),
        signs=("<|channel|>analysis",),
        aliases=("openai_gptoss",),
        answer_opening=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
        ),
        answer_closing=(_NEXT_MESSAGE,),
        has_channels=True,
    ),
    "gemma4": ThoughtFormat(("<|channel>thought",), ("<channel|>",), ("<|channel>",)),
    "mistral": ThoughtFormat(("[THINK]",), ("[/THINK]",), ("[THINK]",)),
    "granite": ThoughtFormat(
        opening=("Here is my thought process:", "Here's my thought process:"),
        closing=("Here is my response:", "Here's my response:"),
        signs=("my thought process:",),
    ),
    "granite33": ThoughtFormat(
        ("<think>",), ("</think>",), ("<response></response>",), (), ("<response>",), ("</response>",)
    ),
    "think": ThoughtFormat(
        opening=("<think>",),
        closing=("</think>",),
        signs=("<think>", "</think>"),
        aliases=("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "olmo3", "nemotron_v3"),
    ),
}
THOUGHT_FORMAT_NAMES = {alias: name for name, row in THOUGHT_FORMATS.items() for alias in (name, *row.aliases)}
