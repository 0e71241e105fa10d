"""What a request says of the model's reasoning."""

from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from protocol.json.schema import Schema

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)
SWITCHES = "enable_thinking", "thinking"  # templates read one or the other


class Thinking(Schema):
    reasoning_effort: Effort | Literal["default"] = "default"
    enable_thinking: bool | None = None
    thinking_token_budget: Annotated[int, Field(ge=-1, lt=2**31)] = -1  # no limit
    include_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def template_variables(self, accepted: tuple[Effort, ...]) -> dict[str, Any]:
        """`accepted` are the efforts that the template knows. One that has no switch just does not read it."""
        effort = None if self.reasoning_effort == "default" else self.reasoning_effort
        asked = *map(self.chat_template_kwargs.get, SWITCHES), self.enable_thinking, effort and effort != "none"
        if (is_on := next((each for each in asked if isinstance(each, bool)), None)) is None:
            return self.chat_template_kwargs
        variables: dict[str, Any] = dict.fromkeys(SWITCHES, is_on)
        if not is_on:
            effort = "none"
        elif effort == "none" or (not effort and "none" in accepted):  # there the effort is the switch
            effort = "medium"
        if effort and (choices := [each for each in accepted if not (is_on and each == "none")]):
            place = EFFORTS.index(effort)
            variables["reasoning_effort"] = min(reversed(choices), key=lambda each: abs(EFFORTS.index(each) - place))
        return variables | self.chat_template_kwargs
