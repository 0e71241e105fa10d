"""vLLM's routes for the tokenizer. `/tokenize` is shared with other dialects."""

from functools import partial

from pydantic import SkipValidation
from starlette.requests import Request
from starlette.responses import Response

from frontend.bodies import work_on_body
from frontend.dialects.framing import json_response, long_json_response
from frontend.dialects.openai.routes import encode_conversation
from frontend.dialects.openai.shapes import TokenizerInfo
from frontend.dialects.openai.wire import OPENAI
from frontend.dialects.typed_call import ANY_KIND, Call, find_model_without_body, typed_endpoint
from frontend.operation import Operation
from protocol.generation import TokenIds
from protocol.schema import Schema
from protocol.text.chat import Conversation
from protocol.text.history import Message
from protocol.text.tokenizer import Tokenizer


class TokenizePrompt(Schema):
    """With `prompt` or `messages`. Special tokens are added by default to a prompt only."""

    model: str | None = None
    prompt: str = ""
    messages: SkipValidation[list[Message] | None] = None  # they are read apart, as a `Conversation`
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class Detokenize(Schema):
    model: str | None = None
    tokens: TokenIds


async def tokenize(call: Call) -> Response:
    typed, body = call.adapted or call.model.text or call.encoder(), await call.parse(TokenizePrompt)
    if body.messages is None:
        typed.info.check_length("prompt", len(body.prompt))
        ids = await typed.tokenizers.encode_async(body.prompt, body.add_special_tokens is not False)
    else:
        conversation = await work_on_body(call.request, lambda: Conversation.read(call.fields))
        ids = await encode_conversation(call.generator, conversation, bool(body.add_special_tokens))
    names = await typed.tokenizers.run(len(ids), partial(_spell, ids)) if body.return_token_strs else None
    return await long_json_response(
        {"count": len(ids), "max_model_len": typed.info.max_model_len, "tokens": ids, "token_strs": names}
    )


def _spell(ids: list[int], tokenizer: Tokenizer) -> list[str]:
    return list(map(tokenizer.name_of, ids))


async def detokenize(call: Call) -> Response:
    typed, body = call.adapted or call.model.text or call.encoder(), await call.parse(Detokenize)
    await work_on_body(call.request, lambda: typed.info.check_ids("tokens", body.tokens))
    return await long_json_response({"prompt": await typed.tokenizers.decode_async(body.tokens)})


async def describe_tokenizer(request: Request) -> Response:
    template = (await find_model_without_body(request, ["generator"])).generator.info.chat_template
    tokens = {name: template.special_tokens.get(name) for name in ("bos_token", "eos_token", "pad_token")}
    return json_response({"tokenizer_class": "PreTrainedTokenizerFast", **tokens, "chat_template": template.source})


ROUTES = [
    Operation(
        OPENAI,
        "POST",
        "/detokenize",
        typed_endpoint(detokenize, ANY_KIND),
        "Turn token ids into text",
        body=Detokenize,
        reply=dict[str, str],
    ),
    Operation(OPENAI, "GET", "/tokenizer_info", describe_tokenizer, "Describe the tokenizer", reply=TokenizerInfo),
]
