"""The parameters that a request may give a pipeline. A name that is not here may only be true or false."""

import re
from collections.abc import Iterator
from typing import Any

from djl_python.builtin.pipeline_requests.inputs import refuse_addresses
from djl_python.builtin.pipeline_requests.tasks import MediaKind, Task
from protocol.config.media import PipelineLimits
from protocol.errors import InvalidRequest, shorten

MEDIA: dict[str, MediaKind] = {"images": "image", "audio": "audio", "videos": "video"}

# They load code or files, reach the Hub, or keep tensors without bound.
_FORBIDDEN = re.compile(
    r"custom_generate|trust_remote_code|generation_config|chat_template|tokenizer|assistant_(model|tokenizer)"
    r"|voice_preset|tesseract_config|load_audio_from_video|return_overflowing_tokens"
    r"|output_(attentions|hidden_states|scores|logits)"
)
_GROUP = re.compile(r"\w+_kwargs|(forward|preprocess)_params|parameters")
_WORD = re.compile(r"[\w+<|> -]{0,64}")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Whole numbers that multiply work. `work.py` bounds the first set, by the model and the inputs.
_COUNTS = _names("""
    num_beams num_return_sequences batch_size max_new_tokens max_length min_new_tokens min_length pad_to_multiple_of
    stride doc_stride max_seq_len
""")
_MOST = {
    "num_workers": 1,
    "no_repeat_ngram_size": 1024,
    "encoder_no_repeat_ngram_size": 1024,
    "prompt_lookup_num_tokens": 64,
    "max_matching_ngram_size": 64,
    "beam_width": 1024,
    "num_frames": 256,
    "frame_sampling_rate": 256,
    "points_per_batch": 256,
    "points_per_crop": 64,
    "crops_n_layers": 2,
    "crop_n_points_downscale_factor": 64,
}
# A number, or a few.
_NUMBERS = _names("""
    seed temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff guidance_scale max_time timeout
    repetition_penalty encoder_repetition_penalty length_penalty exponential_decay_length_penalty penalty_alpha
    diversity_penalty num_beam_groups pad_token_id bos_token_id eos_token_id decoder_start_token_id
    forced_bos_token_id forced_eos_token_id chunk_length_s stride_length_s max_question_len max_answer_len
    threshold mask_threshold overlap_mask_area_threshold compression_ratio_threshold logprob_threshold
    no_speech_threshold pred_iou_thresh stability_score_thresh stability_score_offset crops_nms_thresh
    crop_overlap_ratio max_hole_area max_sprinkle_area
""")
_MOST_NUMBERS = 16
# A choice among names.
_WORDS = _names("""
    padding padding_side truncation function_to_apply aggregation_strategy handle_long_generation early_stopping
    return_type return_tensors return_timestamps generation_mode subtask task language lang src_lang tgt_lang
    prompt_condition_type speaker reasoning_effort
""")
# Text and token ids, which no pipeline takes for an address.
_DATA = _names("""
    text text_pair prefix question query word_boxes candidate_labels text_queries hypothesis_template targets tools
    documents ignore_labels offset_mapping delimiter stop_sequence stop_sequences stop_strings bad_words_ids
    sequence_bias suppress_tokens begin_suppress_tokens forced_decoder_ids
""")


def check_parameters(parameters: dict[str, Any], task: Task, limits: PipelineLimits) -> list[tuple[str, str, Any]]:
    """Returns the field, name and value of each, with those inside groups such as `generate_kwargs`."""
    found = list(_flatten("parameters", parameters))
    for field, name, value in found:
        if name in MEDIA and task.kind != "unknown":
            if field != f"parameters.{name}":
                raise InvalidRequest(field, f"media must be in inputs or parameters.{name}")
        elif problem := _find_problem(name, value, task, limits):
            raise InvalidRequest(field, problem)
        if task.kind == "unknown":
            refuse_addresses(field, value)
    return found


def _flatten(field: str, parameters: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    for name, value in parameters.items():
        if isinstance(value, dict) and _GROUP.fullmatch(name):
            yield from _flatten(f"{field}.{shorten(name)}", value)
        elif isinstance(value, str | int | float | list | dict):  # any other object is an input formatter's own
            yield f"{field}.{shorten(name)}", name, value


def _find_problem(name: str, value: Any, task: Task, limits: PipelineLimits) -> str | None:
    if _FORBIDDEN.fullmatch(name):
        return "cannot be set by a request" if value else None
    if _GROUP.fullmatch(name):
        return "must be an object"
    if name in _COUNTS or name in _MOST:
        if not isinstance(value, int) or value < 0:
            return f"must be a whole number, 0 or more, got {shorten(repr(value))}"
        return f"is {value}; the limit is {_MOST[name]}" if value > _MOST.get(name, value) else None
    if name in _NUMBERS:
        numbers = value if isinstance(value, list) else [value]
        are_few = len(numbers) <= _MOST_NUMBERS and all(isinstance(number, int | float) for number in numbers)
        return None if are_few else f"must be a number, or at most {_MOST_NUMBERS} of them"
    if isinstance(value, list | dict) and len(value) > limits.max_pipeline_inputs:
        return f"has {len(value)} items; the limit is {limits.max_pipeline_inputs} (option.max_pipeline_inputs)"
    if name in _DATA or task.kind == "unknown":
        return None
    if name in _WORDS:
        return None if isinstance(value, str | int) and _WORD.fullmatch(str(value)) else "must be a short name"
    # An image processor's steps are what bound the size of the model's input.
    if isinstance(value, bool) and (name == "do_sample" or not name.startswith("do_")):
        return None
    return "is not a parameter that a request may give a pipeline"
