"""Load a model, and turn a call's tokens into its result."""

import contextlib
import os
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError
from tqdm import tqdm

from djl_python.pipeline.call import PipelineCall
from djl_python.pipeline.inputs import GenerationKeys, TextGenerationInput, read_generation_config
from djl_python.pipeline.outputs import GeneratedText, TextGenerationOutput
from djl_python.serving.hub import locate_model
from djl_python.serving.loading import load_generator
from djl_python.serving.loop import EngineLoop
from djl_python.serving.loop_thread import LoopThread
from djl_python.serving.preparation import Preparer
from protocol.compatibility import review_options
from protocol.config.settings import DeviceOptions, Options, keys_of
from protocol.errors import InvalidRequest

_SECONDS_BEFORE_A_BAR = 2


class Pipeline:
    @staticmethod
    def create(task: str, model_path: str | os.PathLike[str] | None = None, **options: Any) -> "TextGeneration":
        if task.lower().replace("-", "_") != "text_generation":
            raise InvalidRequest("task", f"must be text_generation, got {task!r}")
        return TextGeneration(model_path=model_path, **options)


class TextGeneration(Pipeline, AbstractContextManager["TextGeneration"]):
    """Safe from any thread. Calls that overlap share the batch."""

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        model_path: str | os.PathLike[str] | None = None,
        sequence_length: int | None = None,
        generation_config: object = None,
        force_max_tokens: bool = False,
        continuous_batch_sizes: Sequence[int] | None = None,
        progress: bool = True,
        **options: Any,
    ) -> None:
        """`options` are the server's, without their `option.`."""
        if not (source := model or model_path):
            raise InvalidRequest("model", "must be a Hub id or a folder")
        if unknown := options.keys() - keys_of(Options, DeviceOptions):
            raise InvalidRequest(min(unknown), "is no option")
        if degrees := options.keys() & {"tensor_parallel_degree", "pipeline_parallel_degree"}:
            raise InvalidRequest(min(degrees), "needs the server, since a lost rank ends its program")
        for finding in review_options({key: value for key, value in options.items() if value is not None}):
            if finding.level == "error":
                raise InvalidRequest(None, finding.text)
        self._defaults = read_generation_config(generation_config)
        GenerationKeys.parse(self._defaults)  # before the wait for the model
        self._ignore_eos, self._shows_progress = force_max_tokens, progress

        renamed = {"max_model_len": sequence_length, "max_num_seqs": max(continuous_batch_sizes or (), default=None)}
        given = {key: value for key, value in (renamed | options).items() if value is not None}
        settings = Options.parse(given | {"model_id": os.fspath(source)})
        generator, self._limits = load_generator(
            locate_model(Path.cwd(), settings), settings, DeviceOptions.parse(given)
        )
        self._tokenizer, self._batch_size = generator.tokenizer, settings.max_rolling_batch_size
        self._engine = LoopThread(EngineLoop(Preparer(generator, settings)))
        weakref.finalize(self, self._engine.close)

    def __call__(self, prompt: str | list[str] | TextGenerationInput | None = None, **keywords: Any) -> Any:
        """A TextGenerationOutput, or with `streaming` a generator of one for each token."""
        if isinstance(prompt, TextGenerationInput):
            keywords, prompt = dict(prompt) | keywords, None
        try:
            asked = TextGenerationInput.model_validate(keywords if prompt is None else keywords | {"prompt": prompt})
        except ValidationError as error:
            raise InvalidRequest.from_validation(error) from None
        call = PipelineCall(
            asked, asked.generation_keys(self._defaults), self._ignore_eos, self._tokenizer, self._limits
        )
        return self._stream(call) if asked.streaming else self._complete(call)

    def close(self) -> None:
        """End the engine's threads. Dropping the pipeline does so too."""
        self._engine.close()
        self._engine.thread.join()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stream(self, call: PipelineCall) -> Iterator[TextGenerationOutput]:
        input_tokens = _input_tokens(call)
        with contextlib.closing(call.run(self._engine, self._batch_size)) as tokens:
            for prompt_index, sequence_index, generated in tokens:
                yield TextGenerationOutput(call.asked.prompt, [generated], input_tokens, prompt_index, sequence_index)

    def _complete(self, call: PipelineCall) -> TextGenerationOutput:
        count = call.keys.num_return_sequences
        answers: list[Any] = [None] * (len(call.prompts) * count)
        pieces: defaultdict[int, list[GeneratedText]] = defaultdict(list)
        bar = tqdm(total=len(answers), unit="sequence", delay=_SECONDS_BEFORE_A_BAR, disable=not self._shows_progress)
        with bar, contextlib.closing(call.run(self._engine, self._batch_size)) as tokens:
            for prompt_index, sequence_index, generated in tokens:
                pieces[place := prompt_index * count + sequence_index].append(generated)
                if generated.finished:
                    answers[place] = _join(pieces.pop(place))
                    bar.update()
        nested = answers if count == 1 else [answers[at : at + count] for at in range(0, len(answers), count)]
        return TextGenerationOutput(call.asked.prompt, nested, _input_tokens(call))


def _join(pieces: list[GeneratedText]) -> GeneratedText:
    scores = [piece.score for piece in pieces if piece.score is not None]
    text = "".join(piece.text for piece in pieces)
    return GeneratedText(text, np.concatenate(scores) if scores else None, True, pieces[-1].finished_reason)


def _input_tokens(call: PipelineCall) -> dict[str, list[list[int]]] | None:
    if not call.asked.return_input_tokens:
        return None
    rows = [prompt.ids for prompt in call.prompts]
    width = max(map(len, rows), default=0) if call.asked.fixed_sequences_length else 0
    return {
        "input_ids": [[0] * (width - len(ids)) + ids for ids in rows],
        "attention_mask": [[0] * (width - len(ids)) + [1] * len(ids) for ids in rows],
    }
