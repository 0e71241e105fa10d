"""A chat means the same typed request in OpenAI's dialect, and on DJL's routes, where formatters see it."""

import pytest

from djl_python.builtin.schema import to_generation_request
from djl_python.lmi.bodies import read_chat
from djl_python.request import Request
from djl_python.serving.loading import load_tokenizer
from frontend.api.openai.schema import OpenAiChat
from protocol.chat.answer import AnswerReader
from protocol.chat.conversation import Conversation
from protocol.chat.pipeline import Chat, ChatOptions
from protocol.chat.template.prompt import encode_prompt, render_prompt
from protocol.config.settings import ChatSettings
from protocol.errors import InvalidRequest
from protocol.wire.grammar import ANY_OBJECT, PLAIN_CALLS
from protocol.wire.model_info import ChatTemplate, ModelInfo

MODEL = ModelInfo(
    max_model_len=200,
    vocab_size=49152,
    chat_template=ChatTemplate(source="{{ messages[-1].content }}"),
    sampling_defaults={"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1},
    default_max_tokens=50,
    takes_grammars=True,
    takes_markup=True,
)
CHAT = {"messages": [{"role": "user", "content": "One two three four"}], "seed": 1}
SCHEMA = {"type": "object"}
VARIANTS = [
    *({name: 2} for name in ("n", "best_of", "top_k", "seed", "max_tokens", "max_completion_tokens", "temperature")),
    *({name: 0.5} for name in ("top_p", "min_p", "typical_p", "presence_penalty", "frequency_penalty")),
    *({name: True} for name in ("ignore_eos", "include_stop_str_in_output")),
    *({"truncate_prompt_tokens": count} for count in (2, -1)),
    {"repetition_penalty": 2},
    {"top_p": 0},
    {"max_tokens": -1},
    {"min_tokens": 60},
    {"logit_bias": {"7": 5}},
    {"stop": "x"},
    {"stop_token_ids": [7]},
    {"skip_special_tokens": False},
    {"add_special_tokens": True},
    {"logprobs": True, "top_logprobs": 2},
    {"stream": True, "stream_options": {"include_usage": True}},
    {"response_format": {"type": "json_object"}},
    {"grammar": {"type": "regex", "value": "a"}},
    {"structured_outputs": {"json": SCHEMA}},
    {"guided_json": SCHEMA},
    {"guided_regex": "a"},
    {"guided_choice": ["a"]},
    {"guided_grammar": None},
    *({"tools": [{"function": {"name": "nap"}}], "tool_choice": choice} for choice in ("auto", "required")),
]


@pytest.fixture(scope="module")
def tokenizer(smol_folder):
    return load_tokenizer(smol_folder, False)


def as_openai(fields, tokenizer):
    chat = Chat(Conversation.read(fields), OpenAiChat.read(fields, MODEL), MODEL)
    return chat.to_request(*encode_prompt(MODEL, chat.conversation, chat.options.add_special_tokens, tokenizer))


def as_lmi(fields, tokenizer, **edits):
    request = Request(read_chat(fields, MODEL, tokenizer, None))
    request.parameters |= edits
    return to_generation_request(request, tokenizer, MODEL)


def test_the_variants_cover_every_option():
    assert set(ChatOptions.model_fields) <= {name for fields in VARIANTS for name in fields}


@pytest.mark.parametrize("fields", VARIANTS, ids=str)
def test_both_dialects_make_the_same_request(tokenizer, fields):
    assert as_lmi(CHAT | fields, tokenizer) == as_openai(CHAT | fields, tokenizer)


def test_what_a_chat_leaves_out_comes_from_the_model(tokenizer):
    request = as_lmi(CHAT | {"top_k": 5, "temperature": None}, tokenizer)
    assert (request.sampling.temperature, request.sampling.top_k, request.max_new_tokens) == (0.6, 5, 50)
    lengths = [as_lmi(CHAT | fields, tokenizer).max_new_tokens for fields in ({"min_tokens": 60}, {"max_tokens": -1})]
    assert lengths == [60, 196]


def test_a_handler_may_change_a_chats_parameters(tokenizer):
    request = as_lmi(CHAT, tokenizer, max_new_tokens=70, do_sample=False)
    assert (request.max_new_tokens, request.sampling.temperature) == (70, 0)


@pytest.mark.parametrize("fields", [{"max_tokens": 500}, {"top_logprobs": 1}, {"stream_options": {}}, {"echo": True}])
def test_djls_routes_take_what_only_openais_rules_refuse(tokenizer, fields):
    assert as_lmi(CHAT | fields, tokenizer).max_new_tokens <= 196
    with pytest.raises(InvalidRequest, match=f"^{next(iter(fields))}: "):
        as_openai(CHAT | fields, tokenizer)


def test_a_worker_that_knows_no_markup_gets_the_grammars_that_it_knows(tokenizer):
    older = MODEL.model_copy(update={"takes_markup": False})

    def ask(**fields):
        fields |= CHAT | {"tools": [{"function": {"name": "nap"}}]}
        chat = Chat(Conversation.read(fields), OpenAiChat.read(fields, older), older)
        prompt, ids = encode_prompt(older, chat.conversation, False, tokenizer)
        return chat.to_request(prompt, ids).grammar, AnswerReader(chat.plan_answer(prompt), "")

    for choice, answer in (("auto", '<tool_call>{"name": "nap"}'), ("required", '[{"name": "nap", "arguments": {}}]')):
        grammar, reader = ask(tool_choice=choice)
        assert reader.push(answer, "eos_token")[-1].reason == "tool_calls"
        assert (grammar is None) == (choice == "auto")
    assert (grammar.tool_format, grammar.allows_text, grammar.calls[0][0]) == (PLAIN_CALLS, False, "nap")


def test_tools_that_are_too_large_for_a_grammar_are_refused_only_if_strict(tokenizer):
    model = MODEL.model_copy(update={"max_model_len": 2**20})

    def schemas(strict, **settings):
        large = {"type": "object", "description": "x" * 2**18}
        tools = [{"name": "large", "parameters": large, "strict": strict}, {"name": "small"}]
        fields = CHAT | {"tools": [{"function": each} for each in tools]}
        served = model.model_copy(update={"chat_settings": ChatSettings(**settings)})
        chat = Chat(Conversation.read(fields), OpenAiChat.read(fields, served), served)
        return [
            text for _, text in chat.to_request(render_prompt(served, chat.conversation, tokenizer), [1]).grammar.calls
        ]

    assert [text == ANY_OBJECT for text in schemas(False)] == [True, False]
    assert schemas(False, check_tool_arguments=False) == [ANY_OBJECT] * 2
    with pytest.raises(InvalidRequest, match=r"^tools: has too many characters"):
        schemas(True)
