"""vLLM's routes for the tokenizer. `/tokenize` is shared with other dialects."""

from functools import partial

from pydantic import SkipValidation
from starlette.requests import Request
from starlette.responses import Response

from frontend.api.openai.errors import OPENAI
from frontend.api.openai.shapes import TokenizerInfo
from frontend.api.typed_request import ANY_KIND, ApiCall, find_model_without_body, typed_route
from frontend.http.framing import json_response, long_json_response
from frontend.http.operation import Operation
from protocol.chat.conversation import Conversation, Message
from protocol.json.schema import Schema
from protocol.tokenizer.tokenizer import Tokenizer
from protocol.wire.generation import TokenIds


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


async def tokenize(call: ApiCall) -> Response:
    typed, body = call.adapted or call.model.text or call.encoder(), await call.parse(TokenizePrompt)
    if body.messages is None:
        typed.info.check_length("prompt", len(body.prompt))
        ids = await typed.tokenizers.encode_async(body.prompt, body.add_special_tokens is not False)
    else:
        conversation = await call.work(lambda: Conversation.read(call.fields))
        _, ids = await call.encode_chat(conversation, bool(body.add_special_tokens))
    names = await typed.tokenizers.run(len(ids), partial(_spell, ids)) if body.return_token_strs else None
    return await long_json_response(
        {"count": len(ids), "max_model_len": typed.info.max_model_len, "tokens": ids, "token_strs": names}
    )


def _spell(ids: list[int], tokenizer: Tokenizer) -> list[str]:
    return list(map(tokenizer.name_of, ids))


async def detokenize(call: ApiCall) -> Response:
    typed, body = call.adapted or call.model.text or call.encoder(), await call.parse(Detokenize)
    await call.work(lambda: typed.info.check_ids("tokens", body.tokens))
    return await long_json_response({"prompt": await typed.tokenizers.decode_async(body.tokens)})


async def describe_tokenizer(request: Request) -> Response:
    template = (await find_model_without_body(request, ["generator"])).generator.info.chat_template
    tokens = {name: template.special_tokens.get(name) for name in ("bos_token", "eos_token", "pad_token")}
    return json_response({"tokenizer_class": "PreTrainedTokenizerFast", **tokens, "chat_template": template.source})


ROUTES = [
    typed_route(OPENAI, "/detokenize", detokenize, ANY_KIND, "Turn token ids into text", Detokenize, dict[str, str]),
    Operation(OPENAI, "GET", "/tokenizer_info", describe_tokenizer, "Describe the tokenizer", reply=TokenizerInfo),
]
