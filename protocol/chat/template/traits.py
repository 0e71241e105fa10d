"""What a chat template can do."""

from typing import Literal, NamedTuple

from protocol.chat.thinking import Effort


class Traits(NamedTuple):
    """By default nothing but turns of the user and the assistant, one after the other."""

    tool_format: str = "hermes"
    thought_format: str = ""
    efforts: tuple[Effort, ...] = ()
    takes_parts: bool = False  # it expects each content as a list
    tools_go: Literal["to_variable", "to_system_key", "to_system_text"] = "to_system_text"

    takes_system: bool = False
    takes_several_systems: bool = False
    takes_late_system: bool = False  # and shows it where it stands
    takes_repeats: bool = False  # of a role
    takes_assistant_first: bool = False
    takes_no_user: bool = False
    lists_tools_with_user: bool = False  # so a turn of the user must come first
    takes_empty_answer: bool = False

    arguments_as: Literal["object", "string"] | None = None  # None if it shows no calls
    takes_several_calls: bool = False
    takes_any_id: bool = False
    takes_unanswered_calls: bool = True
    text_before_calls: Literal["stays", "joins_thought", "gets_own_turn"] = "stays"
    blank_thought: str = ""  # with this as their thought, calls are shown as they were made with thinking off

    takes_results: bool = False
    takes_lone_results: bool = False  # that follow no call
    takes_user_after_result: bool = True

    def with_plain_turns(self) -> "Traits":
        return Traits(self.tool_format, self.thought_format, self.efforts, self.takes_parts, self.tools_go)
