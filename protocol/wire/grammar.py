"""Structured output: the ways that clients ask for it, and the one form in which it reaches the worker."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from protocol.errors import InvalidRequest
from protocol.json.limits import count_characters
from protocol.json.schema import Schema

MAX_GRAMMAR_CHARACTERS = 2**18
_MOST_CHARACTERS_OVER_PROMPTS = 2**22  # more, since only a batch's worth of a request's prompts run at once
PLAIN_CALLS = "json_array"  # the tool format that needs no knowledge of the model
ANY_OBJECT = json.dumps({"type": "object"})

JsonSchema = dict[str, Any] | str  # or its JSON text
Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]


class Grammar(BaseModel):
    """The answer must match one of the parts that are set. Schemas are JSON text."""

    model_config = ConfigDict(frozen=True)

    field: str  # where the request had it, for errors
    json_schema: str | None = None
    regex: str | None = None
    choice: tuple[str, ...] = ()
    calls: tuple[tuple[str, str], ...] = ()  # each tool's name and schema
    allows_several_calls: bool = True

    # Only a worker that `takes_markup` gets other values than these. Formats are rows in `chat/formats`.
    allows_text: bool = False  # any text, with any calls in it
    tool_format: str = PLAIN_CALLS
    lenient_tools: tuple[str, ...] = ()  # of their schemas, what cannot be enforced is left out
    thought_format: str = ""  # a free thought may come before the answer
    is_in_thought: bool = False  # the prompt has opened it
    thought_budget: int = -1  # after this many tokens it is closed

    @property
    def size(self) -> int:
        parts = self.json_schema or "", self.regex or "", *self.choice, *(schema for _, schema in self.calls)
        return sum(map(len, parts)) + len(self.choice)

    def checked(self, sequences: int = 1, prompts: int = 1) -> "Grammar":
        """Each sequence holds a copy, which takes some hundred times its size."""
        for copies, limit in (
            (sequences, MAX_GRAMMAR_CHARACTERS),
            (sequences * prompts, _MOST_CHARACTERS_OVER_PROMPTS),
        ):
            if self.size * copies > limit:
                for_each = f" for each of {copies} answers" if copies > 1 else ""
                raise InvalidRequest(self.field, f"has {self.size} characters{for_each}; the limit is {limit} in all")
        return self


class ResponseFormat(Schema):
    """OpenAI's `response_format` and TGI's `grammar`. Clients mix the two."""

    type: Literal["text", "json", "json_object", "json_schema", "regex"]
    json_schema: dict[str, Any] | None = None
    value: JsonSchema | None = None

    def to_grammar(self, field: str) -> Grammar | None:
        match self.type, self.json_schema or self.value:
            case "text", _:
                return None
            case "regex", str(pattern):
                return Grammar(field=field, regex=pattern)
            case "json_object", None:
                return _from_schema(field, {"type": "object"})
            case ("json_schema", {"schema": dict() | str() as schema}) | (
                "json" | "json_object",
                dict() | str() as schema,
            ):
                return _from_schema(field, schema)
        needs = {"regex": "a pattern in value", "json": "a schema in value", "json_schema": "json_schema.schema"}
        raise InvalidRequest(field, f"the type {self.type} needs {needs[self.type]}")


class StructuredOutputs(Schema):
    """vLLM's."""

    json_: JsonSchema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: None = Field(None, description="Not supported")
    structural_tag: None = Field(None, description="Not supported")

    def to_grammars(self, prefix: str) -> list[Grammar | None]:
        return [
            None if self.json_ is None else _from_schema(f"{prefix}json", self.json_),
            _from_schema(f"{prefix}json_object", {"type": "object"}) if self.json_object else None,
            None if self.regex is None else Grammar(field=f"{prefix}regex", regex=self.regex),
            Grammar(field=f"{prefix}choice", choice=tuple(self.choice)) if self.choice else None,
        ]


class Constraints(Schema):
    """Every dialect takes every spelling, since one that was ignored would give free text."""

    response_format: ResponseFormat | None = None
    grammar: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonSchema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: None = Field(None, description="Not supported")

    def to_grammar(self) -> Grammar | None:
        if not self.model_fields_set & Constraints.model_fields.keys():
            return None
        guided = StructuredOutputs(json=self.guided_json, regex=self.guided_regex, choice=self.guided_choice)
        candidates = [
            self.response_format.to_grammar("response_format") if self.response_format else None,
            self.grammar.to_grammar("grammar") if self.grammar else None,
            *(self.structured_outputs.to_grammars("structured_outputs.") if self.structured_outputs else ()),
            *guided.to_grammars("guided_"),
        ]
        first, *others = [grammar for grammar in candidates if grammar] or [None]
        if first and others:
            raise InvalidRequest(first.field, "only one kind of structured output can be asked for at a time")
        return first.checked() if first else None


def _from_schema(field: str, schema: JsonSchema) -> Grammar:
    return Grammar(field=field, json_schema=schema if isinstance(schema, str) else dump_schema(field, schema))


def dump_schema(field: str, schema: dict[str, Any]) -> str:
    """It is measured first, since writing megabytes would hold the GIL."""
    if count_characters(schema, MAX_GRAMMAR_CHARACTERS) > MAX_GRAMMAR_CHARACTERS:
        raise InvalidRequest(field, f"has too many characters; the limit is {MAX_GRAMMAR_CHARACTERS}")
    return json.dumps(schema)
