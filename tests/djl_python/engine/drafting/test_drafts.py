"""A draft model or an MTP head changes the number of steps, and nothing else."""

import random

import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.modeling_layers import MtpLayer

from djl_python.engine import speculation
from djl_python.engine.drafting.drafts import DraftModel
from djl_python.engine.drafting.payoff import Costs
from protocol.wire.generation import GenerationRequest, Sampling
from tests.djl_python.engine.families import FULL, family_folder, randomize_all, tiny_config
from tests.djl_python.engine.models import generate, open_engine, save_tiny_model
from tests.djl_python.engine.test_speculation import REQUESTS

SAMPLED = Sampling(temperature=0.7, top_p=0.9, repetition_penalty=1.1, seed=3)


@pytest.fixture(autouse=True)
def always_guess(monkeypatch):
    """With models this small it would never pay."""
    monkeypatch.setattr(Costs, "is_worth_a_pass", lambda *_: True)
    monkeypatch.setattr(Costs, "is_worth_a_row", lambda *_: True)
    monkeypatch.setattr(speculation, "_BETTER_THAN_A_MODEL", 0.9)


def request(length, new_tokens=40, sampling=SAMPLED):
    ids = random.Random(length).choices(range(3, 300), k=length)
    return GenerationRequest(prompt_ids=ids, max_new_tokens=new_tokens, ignore_eos=True, sampling=sampling)


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_every_pick_has_the_bits_of_plain_decoding(name, tmp_path_factory, monkeypatch):
    folder = family_folder(name, tmp_path_factory.getbasetemp())
    monkeypatch.setattr(DraftModel, "most_tokens", 64)
    with (
        open_engine(folder, folder, threads=1, kv_cache_tokens=256) as guessing,
        open_engine(folder, threads=1) as plain,
    ):

        @settings(max_examples=15)
        @given(st.lists(REQUESTS, min_size=1, max_size=6))
        def check(requests):
            assert generate(guessing, requests) == generate(plain, requests)
            assert guessing.scheduler.pool.in_use == 0

        check()
    assert guessing.speculator.drafted > guessing.speculator.accepted > 50


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3_5_text"])
def test_a_model_that_drafts_for_itself_is_right_even_when_it_samples(name, tmp_path_factory):
    folder = family_folder(name, tmp_path_factory.getbasetemp())
    with open_engine(folder, folder, quantize="int8", threads=1) as engine:
        generate(engine, [request(300), request(7, 60)])
    assert engine.speculator.drafted == engine.speculator.accepted > 60


@pytest.mark.parametrize("vocab_size", [200, 450])
def test_a_draft_may_be_padded_otherwise(vocab_size, tmp_path, tmp_path_factory):
    folder = family_folder("llama", tmp_path_factory.getbasetemp())
    with (
        open_engine(folder, save_tiny_model(tmp_path, "llama", vocab_size=vocab_size)) as guessing,
        open_engine(folder) as plain,
    ):
        assert generate(guessing, [request(30)]) == generate(plain, [request(30)])
    assert guessing.speculator.drafted > 30


def test_a_draft_stays_within_its_own_context(tmp_path, tmp_path_factory, monkeypatch):
    ends, usual = [], DraftModel._forward

    def forward(self, parts, logits):
        ends.extend(end for _, end, _ in parts)
        usual(self, parts, logits)

    monkeypatch.setattr(DraftModel, "_forward", forward)
    draft = save_tiny_model(tmp_path, "llama", max_position_embeddings=130)
    with open_engine(family_folder("llama", tmp_path_factory.getbasetemp()), draft) as engine:
        generate(engine, [request(300, 150)])
    assert 66 < max(ends) <= 130


def test_a_full_batch_never_runs_the_draft(tmp_path_factory, monkeypatch):
    folder = family_folder("llama", tmp_path_factory.getbasetemp())
    with open_engine(folder, folder) as engine:
        monkeypatch.delattr(DraftModel, "_forward")
        assert all(len(picks) == 40 for picks in generate(engine, [request(length) for length in range(9, 14)]))


MTP_NAMES = {
    "qwen3_5_text": {"mtp_block": "mtp.layers.0", "eh_proj": "mtp.fc", "post_norm": "mtp.norm"}
    | {"enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden"},
    "deepseek_v3": {"mtp_block": "model.layers.2", "post_norm": "model.layers.2.shared_head.norm"}
    | {name: f"model.layers.2.{name}" for name in ("enorm", "hnorm", "eh_proj")},
}


def save_with_mtp_head(folder, name):
    model = randomize_all(
        transformers.AutoModelForCausalLM.from_config(
            tiny_config(name), attn_implementation="eager", experts_implementation="eager"
        )
    )
    assert getattr(model.config, "layer_types", [FULL] * 2)[1] == FULL
    head = randomize_all(MtpLayer(model.config, type(model.model.layers[1]), type(model.model.norm), 1))
    model.save_pretrained(folder)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for own, tensor in head.state_dict().items():
        module, _, rest = own.partition(".")
        tensors[f"{MTP_NAMES[name][module]}.{rest}"] = tensor
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return model.eval(), head.eval()


@torch.inference_mode()
def guess_in_transformers(model, head, tokens):
    """The next two, greedily."""
    states, tokens = model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state, tokens[1:]
    for _ in range(2):
        positions, mask = torch.arange(len(tokens))[None], torch.full((len(tokens),) * 2, -torch.inf).triu(1)
        embeddings, angles = model.model.embed_tokens(torch.tensor([tokens])), model.model.rotary_emb(states, positions)
        last = head(embeddings, states, angles, mask[None, None], positions, None)[:, -1:]
        states, tokens = torch.cat([states, last], 1), [*tokens, model.lm_head(last).argmax().item()]
    return tuple(tokens[-2:])


@pytest.mark.parametrize("name", MTP_NAMES)
def test_an_mtp_head_guesses_what_transformers_does(name, tmp_path, caplog):
    (model, head), guesses = save_with_mtp_head(tmp_path, name), {}
    asked = [request(300, 12, Sampling()), request(5, 12, Sampling())]
    with open_engine(tmp_path, speculative_draft_model="MTP", max_speculative_tokens=4) as engine:
        forward = engine.runner.forward

        def note(chunks, logits):
            guesses.update({tuple(each.sequence.tokens): each.draft_tokens[:2] for each in chunks if each.room > 1})
            forward(chunks, logits)

        engine.runner.forward = note
        answers = generate(engine, asked)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    assert len(guesses) > 12
    assert guesses == {tokens: guess_in_transformers(model, head, list(tokens)) for tokens in guesses}
    with open_engine(tmp_path) as plain:
        assert answers == generate(plain, asked)


@pytest.mark.parametrize(
    ("name", "cause"), [("llama", "no MTP head in this family"), ("qwen3_5_text", "no floating-point mtp.")]
)
def test_a_model_without_a_head_is_served_with_a_warning(name, cause, tmp_path_factory, caplog):
    with open_engine(family_folder(name, tmp_path_factory.getbasetemp()), speculative_draft_model="mtp") as engine:
        assert len(generate(engine, [request(5)])[0]) == 40
    assert cause in caplog.text
