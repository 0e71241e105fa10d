"""A request's text for its span, in the shape that OpenTelemetry gives to messages. Images are only named."""

import json
from collections import defaultdict
from collections.abc import Iterator

from frontend.jobs.caller import RequestRecord
from frontend.jobs.job import Job
from protocol.chat.answer import AnswerPlan, AnswerReader, Block, Delta, End
from protocol.chat.conversation import Conversation, Message
from protocol.chat.openai import Json, openai_reason
from protocol.wire.generation import TokenEvent, decode_events


def describe_messages(record: RequestRecord) -> dict[str, str]:
    asked = [message for prompt in record.prompts for message in _describe_prompt(prompt)]
    plan = record.readers[0].plan if record.readers else None
    answers = [answer for job in record.jobs for answer in _describe_answers(job, plan)]
    both = {"gen_ai.input.messages": asked, "gen_ai.output.messages": answers}
    return {name: json.dumps(messages) for name, messages in both.items() if messages}


def _describe_prompt(prompt: Conversation | str) -> list[Json]:
    if isinstance(prompt, str):
        return [{"role": "user", "parts": [{"type": "text", "content": prompt}]}]
    return [{"role": message.role, "parts": list(_describe_parts(message))} for message in prompt.messages]


def _describe_parts(message: Message) -> Iterator[Json]:
    if message.thought:
        yield {"type": "reasoning", "content": message.thought}
    for part in [{"text": message.content}] if isinstance(message.content, str) else message.content:
        if "text" not in part:
            yield {"type": "image"}
        elif message.role == "tool":
            yield {"type": "tool_call_response", "id": message.tool_call_id, "response": part["text"]}
        elif part["text"]:
            yield {"type": "text", "content": part["text"]}
    for call in message.tool_calls:
        yield {"type": "tool_call", "id": call.id, "name": call.function.name, "arguments": call.function.arguments}


def _describe_answers(job: Job, plan: AnswerPlan | None) -> Iterator[Json]:
    """They are read anew, since a streamed response keeps nothing."""
    sequences: defaultdict[int, list[TokenEvent]] = defaultdict(list)
    for token in (each for chunk in job.transcript or () for each in decode_events(chunk) if not each.in_prompt):
        sequences[token.sequence].append(token)
    for _, tokens in sorted(sequences.items()):
        reader, passages = AnswerReader(plan, ""), list[tuple[Block, list[str]]]()
        reason: str | None = "error"
        for event in (event for each in tokens for event in reader.push(each.text, each.finish_reason, each.id)):
            if isinstance(event, Delta):
                if not passages or passages[-1][0] != event.block:
                    passages.append((event.block, []))
                passages[-1][1].append(event.text)
            elif isinstance(event, End):
                reason = "tool_call" if event.reason == "tool_calls" else openai_reason(event.reason)
        parts = [_describe_block(block, "".join(pieces)) for block, pieces in passages]
        yield {"role": "assistant", "parts": parts, "finish_reason": reason}


def _describe_block(block: Block, text: str) -> Json:
    if block.kind == "call":
        return {"type": "tool_call", "name": block.name, "arguments": text}
    return {"type": "reasoning" if block.kind == "thought" else "text", "content": text}
