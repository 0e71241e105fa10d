"""Folders that look like a plain encoder, and are not."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from djl_python.builtin.preview import preview
from djl_python.builtin.tasks import choose_task
from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.huggingface import HuggingFaceService
from djl_python.serving.encoder import Encoder
from protocol.config.settings import EncoderOptions, Options
from protocol.errors import LoadError
from protocol.wire.encoding import EncoderInput, EncodingRequest
from tests.djl_python.engine.encoders.test_encoders import encode, make_inputs, reference, save, write_modules

SAVED, MEAN = "config_sentence_transformers.json", {"pooling_mode": "mean"}


def update(folder, name, **fields):
    (folder / name).write_text(json.dumps(Checkpoint(folder).read_json(name) | fields))


def modules(*types):
    return lambda folder: (folder / "modules.json").write_text(json.dumps([{"type": each} for each in types]))


def change_weights(folder, change, name="model.safetensors"):
    weights = safetensors.torch.load_file(folder / "model.safetensors", device="cpu")
    weights = {key: value.clone() for key, value in weights.items()}
    change(weights)
    (folder / "model.safetensors").unlink()
    (torch.save if name.endswith(".bin") else safetensors.torch.save_file)(weights, folder / name)


def add_projection(weights):
    weights["linear.weight"] = torch.zeros(8, 48)


def load(folder, runner="auto"):
    return Encoder(folder, Options(runner=runner), EncoderOptions(), False)


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("ColBERT", lambda folder: update(folder, "config.json", architectures=["HF_ColBERT"])),
        ("ColBERT", lambda folder: update(folder, "config.json", architectures=["ColBertModel"])),
        ("ColBERT", lambda folder: update(folder, "artifact.metadata", query_maxlen=32)),
        ("ColBERT", lambda folder: update(folder, SAVED, query_length=32, document_length=180)),
        ("ColBERT", lambda folder: update(folder, SAVED, similarity_fn_name="MaxSim")),
        ("ColBERT", lambda folder: update(folder, SAVED, model_type="MultiVectorEncoder")),
        ("ColBERT", modules("sentence_transformers.models.Transformer", "pylate.models.Dense.Dense")),
        ("ColBERT", modules("Transformer", "Dense")),
        ("ColBERT", lambda folder: change_weights(folder, add_projection)),
        ("ColBERT", lambda folder: change_weights(folder, add_projection, "pytorch_model.bin")),
        ("SPLADE", modules("MLMTransformer", "SpladePooling")),
        ("SPLADE", lambda folder: update(folder, SAVED, model_type="SparseEncoder")),
        ("CrossEncoder", lambda folder: update(folder, SAVED, model_type="CrossEncoder")),
        ("Normalize, Dense", modules("Transformer", "Pooling", "Normalize", "Dense")),
        ("relative_key", lambda folder: update(folder, "config.json", position_embedding_type="relative_key")),
        ("fill-mask", lambda folder: update(folder, "sentence_bert_config.json", transformer_task="fill-mask")),
        ("config_args", lambda folder: update(folder, "sentence_bert_config.json", config_args={"is_decoder": True})),
    ],
)
def test_a_check_and_a_load_refuse_it_by_name(tmp_path, gpt2_folder, cause, change):
    save(tmp_path, gpt2_folder, "bert")
    assert preview(tmp_path, {})["findings"] == []
    change(tmp_path)
    for options in ({}, {"task": "text-embedding"}):
        ((level, text),) = preview(tmp_path, options)["findings"]
        assert (level, cause in text.removeprefix(str(tmp_path))) == ("error", True)
        with pytest.raises(LoadError, match=cause):
            choose_task(Options(**options), Checkpoint(tmp_path))


def test_a_classifier_needs_all_of_its_head(tmp_path, gpt2_folder):
    save(tmp_path, gpt2_folder, "bert", transformers.AutoModelForSequenceClassification)
    change_weights(tmp_path, lambda weights: weights.pop("bert.pooler.dense.weight"))
    service, properties = HuggingFaceService(), {"model_id": str(tmp_path), "model_dir": str(tmp_path)}
    update(tmp_path, "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    service.initialize(properties)
    with pytest.raises(LoadError, match=r"no weights for bert\.pooler\.dense\.weight"):
        service.add_encoder_to_pipeline(properties)
    save(tmp_path, gpt2_folder, "bert")
    assert (
        "no weights for a classifier's head" in preview(tmp_path, {"task": "text-classification"})["findings"][0].text
    )


@pytest.mark.parametrize("runner", ["auto", "transformers"])
def test_an_embedder_needs_finite_weights_and_all_but_the_poolers(tmp_path, gpt2_folder, runner):
    save(tmp_path, gpt2_folder, "bert")
    name = "encoder.layer.1.output.dense.weight"
    change_weights(tmp_path, lambda weights: weights.pop("pooler.dense.weight"))
    assert load(tmp_path, runner).info.width == 48
    change_weights(tmp_path, lambda weights: weights[name][0].fill_(torch.nan))
    with pytest.raises(LoadError, match="not finite"):
        load(tmp_path, runner)
    change_weights(tmp_path, lambda weights: weights.pop(name))
    with pytest.raises(LoadError, match=f"no weights for {name}"):
        load(tmp_path, runner)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "no config.json"),
        ({"bias": True}, "no weights for linear.bias"),
        ({"module_input_name": "token_embeddings"}, "on the pooled vector"),
    ],
)
def test_a_dense_layer_is_not_guessed(tmp_path, gpt2_folder, config, cause):
    save(tmp_path, gpt2_folder, "bert")
    write_modules(tmp_path, MEAN, "Transformer", "Pooling", "Dense")
    safetensors.torch.save_file({"linear.weight": torch.zeros(8, 48)}, tmp_path / "2_Dense/model.safetensors")
    if config:
        update(tmp_path, "2_Dense/config.json", **config)
    with pytest.raises(LoadError, match=cause):
        load(tmp_path)


def test_the_pooling_is_not_guessed(tmp_path, gpt2_folder):
    save(tmp_path, gpt2_folder, "bert")
    modules("Transformer")(tmp_path)
    with pytest.raises(LoadError, match="no Pooling module"):
        load(tmp_path)


@pytest.mark.parametrize("runner", ["kernels", "transformers"])
def test_a_saved_width_padding_in_a_text_and_each_tokens_state(tmp_path, gpt2_folder, runner):
    model = save(tmp_path, gpt2_folder, "roberta")
    write_modules(tmp_path, MEAN, "Transformer", "Pooling")
    update(tmp_path, SAVED, truncate_dim=5)
    inputs = [EncoderInput([7, 1, 8, 1, 1, 9], [0] * 6), *make_inputs(False)[:3], EncoderInput([1, 7], [0] * 2)]
    encoder, states = load(tmp_path, runner), [reference(model, each) for each in inputs]
    np.testing.assert_allclose(encode(encoder, inputs), [each.mean(0)[:5] for each in states], atol=1e-4)
    unpooled, pooled = encoder.encode([EncodingRequest(inputs=inputs, pools=False), EncodingRequest(inputs=inputs)])
    np.testing.assert_allclose(unpooled, np.vstack(states), atol=1e-4)
    assert pooled.shape == (5, encoder.info.width) == (5, 5)
