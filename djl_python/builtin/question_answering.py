"""The extractive pipeline that transformers 4 had: the span of a context that answers a question."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from djl_python.builtin.tasks import QUESTIONS
from protocol.errors import InvalidRequest

Answer = dict[str, Any]

_USUAL_WINDOW, _USUAL_STRIDE = 384, 128


class QuestionAnswering:
    task = QUESTIONS

    def __init__(self, folder: Path, device: str = "cpu", **options: Any) -> None:
        kind = transformers.AutoModelForQuestionAnswering
        self.model: Any = kind.from_pretrained(folder, dtype=torch.float32, **options).to(device)
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, **options)

    def __call__(self, inputs: Any, batch_size: int = 1, max_question_len: int = 0, **parameters: Any) -> Any:
        answers = [self._answer(question, context, **parameters) for question, context in _read_pairs(inputs)]
        return answers[0] if len(answers) == 1 else answers

    def _answer(
        self,
        question: str,
        context: str,
        top_k: int = 1,
        max_answer_len: int = 15,
        max_seq_len: int | None = None,
        doc_stride: int | None = None,
        handle_impossible_answer: bool = False,
        align_to_words: bool = True,
    ) -> Answer | list[Answer]:
        if min(top_k, max_answer_len) < 1:
            raise InvalidRequest("parameters", "top_k and max_answer_len must be at least 1")
        answers: dict[str, Answer] = {}
        no_answer = 1.0
        for window in self._split(question, context, max_seq_len, doc_stride):
            scores, of_none = self._score_spans(window)
            no_answer = min(no_answer, of_none)
            scores = scores.triu().tril(max_answer_len - 1).flatten()
            # Several spans may widen to the same words, whose scores add up.
            best = scores.topk(min(2 * top_k + 10 if align_to_words else top_k, int(scores.count_nonzero())))
            for score, span in zip(best.values.tolist(), best.indices.tolist(), strict=True):
                first, last = divmod(span, len(window.ids))
                start, end = _locate(window, first, last, align_to_words)
                found = {"score": 0.0, "start": start, "end": end, "answer": context[start:end]}
                answers.setdefault(context[start:end].lower(), found)["score"] += score
        empty = [{"score": no_answer, "start": 0, "end": 0, "answer": ""}] * (handle_impossible_answer or not answers)
        ranked = sorted([*answers.values(), *empty], key=lambda answer: -answer["score"])[:top_k]
        return ranked[0] if len(ranked) == 1 else ranked

    def _split(self, question: str, context: str, length: int | None, overlap: int | None) -> list[Any]:
        """Windows that each hold the question and a part of the context."""
        length = length or min(self.tokenizer.model_max_length, _USUAL_WINDOW)
        overlap = min(length // 2, _USUAL_STRIDE) if overlap is None else overlap
        taken = len(self.tokenizer.tokenize(question)) + self.tokenizer.num_special_tokens_to_add(pair=True)
        if length - taken < overlap + max(1, length // 16):
            raise InvalidRequest("inputs.question", f"leaves too little of the {length} tokens of max_seq_len")
        cutting = {"truncation": "only_second", "max_length": length, "stride": overlap}
        return list(self.tokenizer(question, context, return_overflowing_tokens=True, **cutting).encodings)

    @torch.inference_mode()
    def _score_spans(self, window: Any) -> tuple[torch.Tensor, float]:
        """The probability of each span, as [first token, last token], and that of there being no answer."""
        ids = torch.tensor([window.ids])
        has_types = "token_type_ids" in self.tokenizer.model_input_names
        inputs = {"input_ids": ids} | ({"token_type_ids": torch.tensor([window.type_ids])} if has_types else {})
        output = self.model(**{name: each.to(self.model.device) for name, each in inputs.items()})
        in_context = torch.tensor([part == 1 for part in window.sequence_ids])
        counts = in_context | (ids[0] == self.tokenizer.cls_token_id)  # which stands for no answer
        starts, ends = (
            logits[0].cpu().masked_fill(~counts, -1e4).softmax(0) for logits in (output.start_logits, output.end_logits)
        )
        return torch.outer(starts * in_context, ends * in_context), float(starts[0] * ends[0])


def _locate(window: Any, first: int, last: int, as_words: bool) -> tuple[int, int]:
    """In characters of the context."""
    if not as_words:
        return window.offsets[first][0], window.offsets[last][1]
    (start, _), (_, end) = (window.word_to_chars(window.token_to_word(at), sequence_index=1) for at in (first, last))
    return start, end


def _read_pairs(inputs: Any) -> Iterator[tuple[str, str]]:
    for each in inputs if isinstance(inputs, list) else [inputs]:
        if not isinstance(each, dict):
            raise InvalidRequest("inputs", "must be an object with a question and a context, or a list of those")
        for name in ("question", "context"):
            if not (isinstance(each.get(name), str) and each[name].strip()):
                raise InvalidRequest(f"inputs.{name}", "must be a text that is not empty")
        yield each["question"], each["context"]
