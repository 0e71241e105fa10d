"""Encoders against transformers, on tiny random models."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from djl_python.serving.encoder import Encoder
from protocol.config.settings import EncoderOptions, Options
from protocol.errors import LoadError
from protocol.wire.encoding import EncoderInput, EncodingRequest
from tests.support import MINILM, ROOT, model_folder

SIZES = {
    "vocab_size": 99,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 300,
}
LENGTHS = 1, 5, 6, 32, 33, 150, 49


def save(folder, tokenizer_folder, model_type, kind=transformers.AutoModel, **config):
    torch.manual_seed(0)
    inner = {"hidden_dim" if model_type == "distilbert" else "intermediate_size": 70}
    model = kind.from_config(transformers.AutoConfig.for_model(model_type, **SIZES | inner | config)).eval()
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1 and name.endswith("weight")), std=0.2)
    model.save_pretrained(folder)
    shutil.copy(tokenizer_folder / "tokenizer.json", folder)
    return model


def make_inputs(has_types):
    chance = np.random.default_rng(0)
    return [
        EncoderInput(chance.integers(5, 99, n).tolist(), [int(has_types and at > 2) for at in range(n)])
        for n in LENGTHS
    ]


@torch.inference_mode()
def reference(model, each):
    types = {"token_type_ids": torch.tensor([each.type_ids])} if any(each.type_ids) else {}
    return model(torch.tensor([each.ids]), **types)[0][0].numpy()


def encode(encoder, inputs):
    return encoder.encode([EncodingRequest(inputs=inputs)])[0]


@pytest.mark.parametrize("classifies", [False, True])
@pytest.mark.parametrize(
    ("model_type", "runner"),
    [
        ("bert", "kernels"),
        ("roberta", "kernels"),
        ("xlm-roberta", "kernels"),
        ("distilbert", "kernels"),
        ("bert", "transformers"),
        ("mpnet", "auto"),
    ],
)
def test_agreement(tmp_path, gpt2_folder, model_type, runner, classifies):
    kind = transformers.AutoModelForSequenceClassification if classifies else transformers.AutoModel
    model, inputs = save(tmp_path, gpt2_folder, model_type, kind, num_labels=3), make_inputs(model_type == "bert")
    own = EncoderOptions(pooling="mean", max_batch_tokens=200)
    encoder = Encoder(tmp_path, Options(runner=runner), own, classifies, model if classifies else None)
    together = encode(encoder, inputs)
    expected = [reference(model, each) if classifies else reference(model, each).mean(0) for each in inputs]
    np.testing.assert_allclose(together, expected, atol=1e-4)
    assert encoder.info.max_model_len == (300 if "bert" in model_type and "roberta" not in model_type else 298)
    if runner == "kernels":
        assert np.array_equal(together, [encode(encoder, [each])[0] for each in inputs])


MODERN = {"num_hidden_layers": 3, "local_attention": 20, "pad_token_id": 0, "max_position_embeddings": 700}


@pytest.mark.parametrize(
    ("model_type", "classifies", "config"),
    [
        ("modernbert", False, MODERN),
        ("modernbert", True, MODERN | {"classifier_pooling": "mean", "norm_bias": True, "classifier_bias": True}),
        ("modernbert", True, MODERN | {"attention_bias": True, "mlp_bias": True, "global_rope_theta": 500.0}),
        ("qwen3", False, {"num_key_value_heads": 2, "head_dim": 20, "max_position_embeddings": 700}),
        ("mistral", False, {"num_key_value_heads": 1, "sliding_window": 37, "max_position_embeddings": 700}),
    ],
)
def test_modernbert_and_decoders_on_the_kernels(tmp_path, gpt2_folder, model_type, classifies, config):
    kind = transformers.AutoModelForSequenceClassification if classifies else transformers.AutoModel
    model = save(tmp_path, gpt2_folder, model_type, kind, num_labels=3, **config)
    inputs = [*make_inputs(False), EncoderInput([*range(5, 95)] * 7, [0] * 630)]
    encoder = Encoder(tmp_path, Options(runner="kernels"), EncoderOptions(max_batch_tokens=200), classifies)
    (together,) = encoder.encode([EncodingRequest(inputs=inputs, pools=classifies)])
    np.testing.assert_allclose(together, np.vstack([reference(model, each) for each in inputs]), atol=2e-4)
    alone = [encoder.encode([EncodingRequest(inputs=[each], pools=classifies)])[0] for each in inputs]
    assert np.array_equal(together, np.vstack(alone))


@pytest.mark.parametrize("threads", [1, 3, 30])
def test_the_same_bits_whether_threads_share_inputs_or_take_whole_ones(tmp_path, gpt2_folder, threads):
    save(tmp_path, gpt2_folder, "bert")
    encoder, inputs = Encoder(tmp_path, Options(threads=threads), EncoderOptions(), False), make_inputs(True) * 5
    assert np.array_equal(encode(encoder, inputs), [encode(encoder, [each])[0] for each in inputs])


def test_int8_keeps_a_trained_embedders_vectors_in_any_batch():
    exact, rounded = (
        Encoder(model_folder(MINILM), Options(quantize=kind), EncoderOptions(), False) for kind in (None, "int8")
    )
    lines = filter(str.strip, (ROOT / "LICENSE").read_text().splitlines())
    inputs = [EncoderInput(ids, [0] * len(ids)) for ids in map(exact.tokenizer.encode, lines)]
    first, second = (each.encode([EncodingRequest(inputs=inputs, normalize=True)])[0] for each in (exact, rounded))
    assert 0.99 < (first * second).sum(1).min() < 0.99999
    assert np.array_equal(encode(rounded, inputs)[-3:], encode(rounded, inputs[-3:]))


def write_modules(folder, pooling, *kinds):
    modules = [
        {"path": f"{at}_{kind}", "type": f"sentence_transformers.models.{kind}"} for at, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    for module in modules:
        (folder / module["path"]).mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


@pytest.mark.parametrize(
    ("stored", "pool"),
    [
        (
            {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True},
            lambda states: [*states[0], *states[2:].max(0)],
        ),
        ({"pooling_mode": ["lasttoken", "mean"]}, lambda states: [*states[-1], *states[2:].mean(0)]),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, lambda states: states[2:].sum(0) / 3**0.5),
        ({"pooling_mode": "weightedmean"}, lambda states: (3 * states[2] + 4 * states[3] + 5 * states[4]) / 12),
    ],
)
def test_pooling_past_a_prompt_and_a_dense_layer(tmp_path, gpt2_folder, stored, pool):
    model, each = save(tmp_path, gpt2_folder, "bert"), make_inputs(False)[1]._replace(unpooled=2)
    pooled = torch.tensor(np.array(pool(reference(model, each))))
    write_modules(tmp_path, stored, "Transformer", "Pooling", "Dense", "Normalize")
    dense = torch.nn.Linear(len(pooled), 7)
    safetensors.torch.save_model(torch.nn.ModuleDict({"linear": dense}), tmp_path / "2_Dense/model.safetensors")
    (tmp_path / "2_Dense/config.json").write_text('{"activation_function": "torch.nn.modules.activation.Tanh"}')
    encoder = Encoder(tmp_path, Options(), EncoderOptions(), False)
    np.testing.assert_allclose(encode(encoder, [each])[0], dense(pooled).tanh().detach(), atol=1e-4)


def test_an_unknown_module_fails_the_load(tmp_path, gpt2_folder):
    save(tmp_path, gpt2_folder, "bert")
    write_modules(tmp_path, {"pooling_mode": "mean"}, "Transformer", "Pooling", "LSTM")
    with pytest.raises(LoadError, match="LSTM"):
        Encoder(tmp_path, Options(), EncoderOptions(), False)
