"""From the model's options to a generator that is ready to serve."""

from pathlib import Path

from pydantic import ValidationError

from djl_python.engine.checkpoint import Checkpoint, read_json
from djl_python.engine.loading import load_engine
from djl_python.progress import report_progress
from djl_python.text.generator import Generator
from protocol.errors import LoadError
from protocol.generation import Sampling
from protocol.model_info import ModelInfo
from protocol.settings import DeviceOptions, Options
from protocol.text.chat import ChatTemplate
from protocol.text.tokenizer import Tokenizer

_DEFAULTED = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"


def load_generator(folder: Path, options: Options, for_device: DeviceOptions) -> tuple[Generator, ModelInfo]:
    checkpoint = Checkpoint(folder)
    described = options.request_limits() | {
        "sampling_defaults": _sampling_defaults(checkpoint),
        "default_max_tokens": checkpoint.generation_config.get("max_new_tokens"),
        "takes_grammars": True,
        "chat_template": read_chat_template(folder, options),
    }
    tokenizer = load_tokenizer(checkpoint.folder, options.trust_remote_code)
    engine = load_engine(checkpoint, options, for_device, report_progress)
    return Generator(engine, tokenizer), ModelInfo.model_validate(engine.limits.model_dump() | described)


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Tokenizer:
    try:
        if (folder / "tokenizer.json").is_file():
            return Tokenizer((folder / "tokenizer.json").read_bytes())
        # Only transformers can convert the older formats, and it is slow to import.
        from transformers import AutoTokenizer

        converted = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if converted.vocab_size <= len(converted.all_special_ids):
            raise ValueError("there is no tokenizer.json and no other vocabulary file")
        return Tokenizer.wrap(converted.backend_tokenizer)
    except Exception as error:  # `tokenizers` raises nothing more specific
        raise LoadError(f"Cannot load the tokenizer in {folder}: {' '.join(str(error).split())}") from None


def read_chat_template(folder: Path, options: Options) -> ChatTemplate:
    files = "special_tokens_map.json", "tokenizer_config.json", "chat_template.json"  # the last is a processor's
    stored = {key: value for name in files for key, value in read_json(dict, folder / name).items()}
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
    return ChatTemplate(source=source, special_tokens=named, tool_call_parser=(options.tool_call_parser or "").lower())


def _sampling_defaults(checkpoint: Checkpoint) -> dict[str, float]:
    stored = checkpoint.generation_config
    defaults = {name: stored[name] for name in _DEFAULTED if stored.get(name) is not None}
    try:
        return Sampling(**defaults).model_dump(include=set(defaults))
    except ValidationError as error:
        name = error.errors()[0]["loc"][0]
        raise LoadError(f"{checkpoint.folder}/generation_config.json has a {name} out of range") from None
