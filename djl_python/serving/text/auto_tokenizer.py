"""A program that turns what AutoTokenizer makes of a folder into a definition for the `tokenizers` library alone.

`protocol/tokenizer/folder.py` runs it. It writes a line of JSON and then the definition, or fails with the cause
as its last line on standard error. It imports nothing of ours, since a model's folder may shadow our packages' names.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import tokenizers

_ENCODING_METHODS = {"__call__", "encode", "tokenize", "_encode_plus", "_batch_encode_plus"}
_SAMPLES = (
    "Hello, World! It's 12345.67 o'clock.",
    "  two spaces,\ta tab\r\n\nand lines \n",
    "Ça coûte cher; cafe\u0301 \ufb01n \uff21 Привет 你好世界 こんにちは 🦉",
)
_WAY_OUT = "To serve a tokenizer.json as it is, remove auto_map and tokenizer_class from tokenizer_config.json"


def convert(folder: Path, trust_remote_code: bool) -> tuple[dict[str, Any], bytes]:
    from transformers import AutoTokenizer

    file = folder / "tokenizer.json"
    try:
        reference = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # `tokenizers` raises nothing more specific
        if "trust_remote_code" in str(error):
            raise ValueError("it has a class of its own, which needs option.trust_remote_code=true") from None
        if trust_remote_code:
            raise ValueError(f"its own class fails with {error!r}. {_WAY_OUT}") from None
        if isinstance(error, ImportError) or not file.is_file():
            raise
        warning = f"tokenizer.json is served as it is, since transformers fails with {error!r}"
        tokenizers.Tokenizer.from_file(str(file))  # unless that file is the cause
        return {"special_tokens": {}, "warning": warning}, file.read_bytes()

    if reference.vocab_size <= len(reference.all_special_ids) and not file.is_file():
        raise ValueError("there is no tokenizer.json and no other vocabulary file")
    named = {name: token for name, token in reference.special_tokens_map.items() if isinstance(token, str)}
    definition = _define(reference, file)
    if not definition or not _reproduces(definition, reference):
        raise ValueError(f"{type(reference).__name__} encodes text in Python, which is not supported. {_WAY_OUT}")
    return {"special_tokens": named, "warning": None}, definition


def _define(reference: Any, file: Path) -> bytes | None:
    if not hasattr(reference, "backend_tokenizer"):
        return file.read_bytes() if file.is_file() else None
    try:
        stored = json.loads(reference.backend_tokenizer.to_str())
    except Exception:  # one of its parts is a Python object
        return None
    if reference.split_special_tokens:
        stored["model"]["split_special_tokens"] = True  # see protocol/tokenizer/tokenizer.py
    return json.dumps(stored, ensure_ascii=False, separators=(",", ":")).encode()


def _reproduces(definition: bytes, reference: Any) -> bool:
    from transformers import PreTrainedTokenizerFast  # the name that version 4 has too, which a model may pin

    classes = [each for each in type(reference).__mro__ if each not in PreTrainedTokenizerFast.__mro__]
    if isinstance(reference, PreTrainedTokenizerFast):
        classes = [each for each in classes if _ENCODING_METHODS & vars(each).keys()]
    if not classes:
        return True
    # Code from the folder could treat any text specially, so samples vouch only for transformers' own classes.
    if not all(each.__module__.startswith("transformers.") for each in classes):
        return False
    ours = tokenizers.Tokenizer.from_buffer(definition)
    ours.no_padding()
    ours.no_truncation()
    ours.encode_special_tokens = reference.split_special_tokens
    return all(
        ours.encode(text, add_special_tokens=adds).ids == reference(text, add_special_tokens=adds)["input_ids"]
        for text in _SAMPLES
        for adds in (True, False)
    )


def main() -> None:
    folder, trust_remote_code = Path(sys.argv[1]), "--trust-remote-code" in sys.argv[2:]
    if not trust_remote_code:
        sys.modules["torch"] = None  # type: ignore[assignment]  # transformers then does without, in half the time
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # a tokenizer's code may print
        try:
            notes, definition = convert(folder, trust_remote_code)
        except Exception as error:
            sys.exit(" ".join(str(error).split()) or repr(error))
        answer.write(json.dumps(notes).encode() + b"\n" + definition)


if __name__ == "__main__":
    main()
