"""From the model's options to a generator that is ready to serve."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import ValidationError

from djl_python.engine.loading import load_engine
from djl_python.engine.weights.checkpoint import Checkpoint, read_json
from djl_python.progress import report_progress
from djl_python.serving.generator import Generator
from djl_python.serving.hub import locate_model
from protocol.chat.formats.calls import TOOL_FORMATS
from protocol.config.settings import DeviceOptions, Options, is_off
from protocol.errors import LoadError, shorten
from protocol.tokenizer.folder import has_vocabulary, names_own_class, read_tokenizer
from protocol.tokenizer.tokenizer import Tokenizer
from protocol.wire.generation import Sampling
from protocol.wire.model_info import ChatTemplate, ModelInfo

_DEFAULTED = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"


def load_generator(folder: Path, options: Options, for_device: DeviceOptions) -> tuple[Generator, ModelInfo]:
    checkpoint = Checkpoint(folder)
    template, draft = read_chat_template(folder, options), find_draft(folder, options)
    described = options.request_limits() | {
        "sampling_defaults": _sampling_defaults(checkpoint),
        "default_max_tokens": checkpoint.generation_config.get("max_new_tokens"),
        "model_type": str(checkpoint.config.get("model_type", "")),
        "decoder_prompt": checkpoint.decoder_prompt,
        "takes_grammars": True,
        "takes_markup": True,
        "chat_template": template,
        "chat_settings": options.chat_settings(),
    }
    with ThreadPoolExecutor(1, "tokenizer") as pool:  # at a first start it waits seconds for another process
        reading = pool.submit(read_tokenizer, folder, options.trust_remote_code)

        def report(stage: str) -> None:
            if reading.done():
                reading.result()  # a bad tokenizer need not wait for the rest of the load
            report_progress(stage)

        engine = load_engine(checkpoint, options, for_device, report, draft)
    try:
        tokenizer = Tokenizer(reading.result().definition)
    except BaseException:
        engine.close()
        raise
    template.special_tokens |= reading.result().special_tokens
    engine.eos_ids |= turn_endings(tokenizer, template, engine.limits.vocab_size)
    generator = Generator(engine, tokenizer, checkpoint.decoder_prompt)
    return generator, ModelInfo.model_validate(engine.limits.model_dump() | described)


def find_draft(folder: Path, options: Options, with_weights: bool = True) -> Checkpoint | None:
    name = options.speculative_draft_model
    if not name or is_off(name) or options.drafts_by_mtp:
        return None
    try:
        draft = Checkpoint(locate_model(Path.cwd(), Options(model_id=name), with_weights))
        ours = load_tokenizer(folder, options.trust_remote_code).vocabulary()
        theirs = load_tokenizer(draft.folder, trust_remote_code=False).vocabulary()
    except LoadError as error:
        raise LoadError(f"option.speculative_draft_model: {str(error).removeprefix('option.model_id: ')}") from None
    # The tuned models of one family add a few tokens of their own.
    if len(others := [token for token in ours if theirs.get(token) != ours[token]]) > len(ours) // 100:
        example = shorten(repr(min(others, key=ours.__getitem__)))
        raise LoadError(
            f"option.speculative_draft_model: {name} has another vocabulary than the model. "
            f"{len(others)} of {len(ours)} tokens, such as {example}, are missing or have other ids"
        )
    return draft


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Tokenizer:
    """It gives the ids that transformers' AutoTokenizer does."""
    return Tokenizer(read_tokenizer(folder, trust_remote_code).definition)


def brings_tokenizer(adapter: Path, base: Tokenizer) -> bool:
    """Whether an adapter's folder has another tokenizer than the model's. Most have a copy of that, or none."""
    if not has_vocabulary(adapter):
        return False
    if not names_own_class(adapter):
        return read_tokenizer(adapter).definition != base.definition
    # An adapter's code is never run. With the model's vocabulary, it was saved from the model's class.
    try:
        is_copy = Tokenizer((adapter / "tokenizer.json").read_bytes()).vocabulary() == base.vocabulary()
    except (OSError, ValueError):
        is_copy = False
    if not is_copy:
        raise LoadError("its tokenizer has a class of its own (auto_map), and an adapter's code is never run")
    return False


def turn_endings(tokenizer: Tokenizer, template: ChatTemplate, vocab_size: int) -> frozenset[int]:
    """The tokenizer's EOS, and those after calls. Many models end turns with one that their configs do not list."""
    after_calls = (name for form in TOOL_FORMATS.values() for name in form.endings if name in (template.source or ""))
    tokens = map(tokenizer.id_of, (template.special_tokens.get("eos_token", ""), *after_calls))
    return frozenset(token for token in tokens if token is not None and token < vocab_size)


def read_chat_template(folder: Path, options: Options) -> ChatTemplate:
    config, older = (read_json(dict, folder / name) for name in ("tokenizer_config.json", "special_tokens_map.json"))
    stored = older | config if "added_tokens_decoder" in config else config | older  # as transformers ranks them
    stored |= read_json(dict, folder / "chat_template.json")  # a processor's
    tokens = {name: token.get("content") if isinstance(token, dict) else token for name, token in stored.items()}
    source, file = stored.get("chat_template"), folder / "chat_template.jinja"
    if isinstance(source, list):
        source = next((each["template"] for each in source if each["name"] == "default"), None)
    if options.chat_template and "{" in options.chat_template:
        source = options.chat_template
    elif options.chat_template or file.is_file():
        try:
            source = Path(options.chat_template or file).read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise LoadError(f"Cannot read the chat template (option.chat_template): {error}") from None
    named = {name: token for name, token in tokens.items() if name.endswith("_token") and isinstance(token, str)}
    return ChatTemplate(source=source, special_tokens=named)


def _sampling_defaults(checkpoint: Checkpoint) -> dict[str, float]:
    stored = checkpoint.generation_config
    defaults = {name: stored[name] for name in _DEFAULTED if stored.get(name) is not None}
    try:
        return Sampling(**defaults).model_dump(include=set(defaults))
    except ValidationError as error:
        name = error.errors()[0]["loc"][0]
        raise LoadError(f"{checkpoint.folder}/generation_config.json has a {name} out of range") from None
