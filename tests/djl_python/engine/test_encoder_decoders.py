"""Tiny T5 and BART against transformers, and the same bits however a source is cut, cached or preempted."""

import random

import pytest
import torch
import transformers

from protocol.errors import LoadError
from protocol.wire.generation import GenerationRequest, Sampling
from tests.djl_python.engine.models import TOLERANCE, fill_caches_with_nan, open_engine, randomize

_T5 = {"d_model": 60, "d_kv": 12, "d_ff": 101, "num_layers": 2, "num_decoder_layers": 3, "num_heads": 4}
_BART = {"d_model": 60, "encoder_attention_heads": 6, "decoder_attention_heads": 3, "max_position_embeddings": 400}
_BART |= {"encoder_layers": 3, "decoder_layers": 2, "encoder_ffn_dim": 101, "decoder_ffn_dim": 70}
CONFIGS = {
    "t5": _T5 | {"decoder_start_token_id": 0},
    "t5-flan": _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "decoder_start_token_id": 0},
    "mt5": _T5 | {"relative_attention_num_buckets": 16, "relative_attention_max_distance": 50},
    "bart": _BART | {"scale_embedding": True},
}
SOURCES = [random.Random(length).choices(range(3, 301), k=length) for length in (1, 32, 75, 300)]


def save(folder, name):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name.partition("-")[0], vocab_size=301, **CONFIGS[name])
    model = randomize(transformers.AutoModelForSeq2SeqLM.from_config(config)).eval()
    model.save_pretrained(folder)
    return model


def answer(engine, sources, start=0, **fields):
    request = GenerationRequest(prompt_ids=[start], max_new_tokens=70, ignore_eos=True, **fields)
    picks = {each: [] for ids in sources for each in engine.add(request, source=engine.runner.encode_text(ids))}
    while not engine.is_idle:
        for result in engine.step():
            picks[result.sequence].append(result.sampled[:2])
    return list(picks.values())


@pytest.mark.parametrize("name", CONFIGS)
@torch.inference_mode()
def test_logprobs_are_those_of_transformers(tmp_path, name):
    model = save(tmp_path, name)
    start = model.config.decoder_start_token_id
    with open_engine(tmp_path, max_model_len=400) as engine:
        fill_caches_with_nan(engine)
        answers = answer(engine, SOURCES, start, sampling=Sampling(temperature=1))
    for ids, picks in zip(SOURCES, answers, strict=True):
        tokens, logprobs = map(list, zip(*picks, strict=True))
        rows = model(torch.tensor([ids]), decoder_input_ids=torch.tensor([[start, *tokens[:-1]]])).logits[0]
        assert rows.log_softmax(-1)[range(70), tokens].tolist() == pytest.approx(logprobs, abs=TOLERANCE / 5)


@pytest.mark.parametrize("quantize", ["", "int8"])
def test_an_answer_has_the_same_bits_in_any_batch(tmp_path, quantize):
    save(tmp_path, "t5-flan")
    options = {"max_model_len": 320, "quantize": quantize}
    fields = {"sampling": Sampling(temperature=0.3, seed=4, presence_penalty=0.1), "sequences": 2}
    with open_engine(tmp_path, threads=1, enable_prefix_caching=False, max_speculative_tokens=0, **options) as engine:
        alone = [picks for ids in SOURCES for picks in answer(engine, [ids], **fields)]
    assert len(set(map(tuple, alone))) == len(alone)
    with open_engine(tmp_path, max_rolling_batch_prefill_tokens=21, kv_cache_tokens=640, **options) as engine:
        assert answer(engine, SOURCES, **fields) == alone
        assert engine.scheduler.preemptions
        reused = engine.scheduler.tokens_reused
        assert answer(engine, SOURCES[-1:], **fields) == alone[-2:]
        assert engine.scheduler.tokens_reused > reused


def test_a_cache_must_hold_a_source_and_its_answer(tmp_path):
    save(tmp_path, "bart")
    with pytest.raises(LoadError, match=r"must hold 816 tokens.*option\.kv_cache_tokens"):
        open_engine(tmp_path, kv_cache_tokens=500)
