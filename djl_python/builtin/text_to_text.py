"""The pipelines for encoder-decoder models that transformers 4 had, with its defaults and its replies."""

from pathlib import Path
from typing import Any

import torch
import transformers

from djl_python.builtin.tasks import SEQUENCE_TO_SEQUENCE, SUMMARIZATION, TRANSLATION
from protocol.errors import InvalidRequest, shorten

_REPLY_KEYS = {SEQUENCE_TO_SEQUENCE: "generated_text", SUMMARIZATION: "summary_text", TRANSLATION: "translation_text"}
_USUAL_BEAMS, _USUAL_TOKENS = 4, 256


class TextToText:
    def __init__(self, folder: Path, task: str, device: str = "cpu", **options: Any) -> None:
        """`task` may name languages, as `translation_en_to_fr` does."""
        self.model: Any = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32, **options)
        self.model.to(device)
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, **options)
        self.task = TRANSLATION if task.startswith(TRANSLATION) else task
        self._defaults: dict[str, Any] = {}
        if self.task == SEQUENCE_TO_SEQUENCE:
            return
        by_task = getattr(self.model.config, "task_specific_params", None) or {}
        stored: dict[str, Any] = next((each for name, each in by_task.items() if name.startswith(task)), {})
        chosen = self.model.generation_config.to_diff_dict() | stored
        self._defaults = {"num_beams": chosen.get("num_beams", _USUAL_BEAMS), "clean_up_tokenization_spaces": False}
        self._defaults |= stored
        if not chosen.keys() & {"max_length", "max_new_tokens"}:
            self._defaults["max_length"] = _USUAL_TOKENS + 1
        if len(words := task.split("_")) == 4:
            self._defaults |= {"src_lang": words[1], "tgt_lang": words[3]}

    def __call__(self, prompts: str | list[str], batch_size: int = 1, **parameters: Any) -> list[dict[str, str]]:
        parameters = self._defaults | parameters.pop("generate_kwargs", {}) | parameters
        parameters.pop("return_text", None)
        prefix, cleans = parameters.pop("prefix", ""), parameters.pop("clean_up_tokenization_spaces", None)
        if "max_new_tokens" in parameters:
            parameters.pop("max_length", None)
        parameters |= self._choose_languages(parameters.pop("src_lang", None), parameters.pop("tgt_lang", None))
        texts = [prefix + prompts] if isinstance(prompts, str) else [prefix + prompt for prompt in prompts]
        reading = {"padding": True, "truncation": parameters.pop("truncation", False), "return_token_type_ids": False}
        encoded = self.tokenizer(texts, return_tensors="pt", **reading).to(self.model.device)
        ids = self.model.generate(**encoded, **parameters)
        answers = self.tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=cleans)
        return [{_REPLY_KEYS[self.task]: text} for text in answers]

    def _choose_languages(self, source: str | None, target: str | None) -> dict[str, int]:
        """Only a model for many languages, such as NLLB, has tokens for them."""
        if not hasattr(self.tokenizer, "src_lang"):
            return {}
        if not (source and target):
            raise InvalidRequest("parameters", "this model needs src_lang and tgt_lang")
        ids = [self._find_language(name, code) for name, code in (("src_lang", source), ("tgt_lang", target))]
        self.tokenizer.src_lang = source
        return {"forced_bos_token_id": ids[1]}

    def _find_language(self, name: str, code: str) -> int:
        known = getattr(self.tokenizer, "lang_code_to_id", {})
        token: int = known.get(code) or self.tokenizer.convert_tokens_to_ids(code)
        if token == self.tokenizer.unk_token_id:
            raise InvalidRequest(f"parameters.{name}", f"the model has no language {shorten(repr(code))}")
        return token
