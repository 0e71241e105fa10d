"""From the model's options to a generator that is ready to serve."""

from pathlib import Path

from pydantic import ValidationError

from djl_python.engine.checkpoint import Checkpoint
from djl_python.engine.loading import load_engine
from djl_python.hub import locate_model
from djl_python.progress import report_progress
from djl_python.text.generator import Generator
from protocol.errors import LoadError
from protocol.generation import ModelInfo, Sampling
from protocol.settings import Options
from protocol.text.tokenizer import Tokenizer

_DEFAULTED = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"


def load_generator(model_dir: Path, options: Options) -> tuple[Generator, ModelInfo]:
    checkpoint = Checkpoint(locate_model(model_dir, options))
    tokenizer = _load_tokenizer(checkpoint.folder, options.trust_remote_code)
    engine = load_engine(checkpoint, options, report_progress)
    info = ModelInfo(**engine.limits.model_dump(), sampling_defaults=_sampling_defaults(checkpoint))
    return Generator(engine, tokenizer), info


def _load_tokenizer(folder: Path, trust_remote_code: bool) -> Tokenizer:
    try:
        if (folder / "tokenizer.json").is_file():
            return Tokenizer((folder / "tokenizer.json").read_bytes())
        # Only transformers can convert the older formats, and it is slow to import.
        from transformers import AutoTokenizer

        converted = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if converted.vocab_size <= len(converted.all_special_ids):
            raise ValueError("there is no tokenizer.json and no other vocabulary file")
        return Tokenizer(converted.backend_tokenizer.to_str().encode())
    except Exception as error:  # `tokenizers` raises nothing more specific
        raise LoadError(f"Cannot load the tokenizer in {folder}: {' '.join(str(error).split())}") from None


def _sampling_defaults(checkpoint: Checkpoint) -> dict[str, float]:
    stored = checkpoint.generation_config
    defaults = {name: stored[name] for name in _DEFAULTED if stored.get(name) is not None}
    try:
        return Sampling(**defaults).model_dump(include=set(defaults))
    except ValidationError as error:
        name = error.errors()[0]["loc"][0]
        raise LoadError(f"{checkpoint.folder}/generation_config.json has a {name} out of range") from None
