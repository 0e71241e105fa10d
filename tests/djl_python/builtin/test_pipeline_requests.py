"""What requests may make transformers' pipelines open and compute, on tiny random models."""

import base64
import io
import json
import re
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from transformers.pipelines import get_supported_tasks

from djl_python import Input
from djl_python.builtin.pipelines import answer_with_pipeline, load_pipeline
from djl_python.encode_decode import decode
from djl_python.input_parser import parse_input_with_formatter
from djl_python.properties_manager.properties import Properties
from protocol.errors import InvalidRequest, LoadError
from tests.media_host import MediaHost
from tests.pictures import data_url, drawing, saved
from tests.sounds import tone, wav

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VISION = SIZES | {"image_size": 16, "patch_size": 8}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<image>", *"abcdefghij"]
TEXT = SIZES | {"vocab_size": len(WORDS), "max_position_embeddings": 512}
TEMPLATE = "{% for m in messages %}{% for p in m.content %}{{ p.text or '<image>' }} {% endfor %}{% endfor %}"
PICTURE = drawing("ellipse", "red", (40, 30))
PNG, SOUND, VIDEO = saved(PICTURE), wav(tone()), b"\0\0\0\x18ftypmp42"
FILES = {"image": PNG, "audio": SOUND, "video": VIDEO}


def tokenizer():
    words = {word: index for index, word in enumerate(WORDS)}
    return hf.BertTokenizer(words, model_max_length=512, extra_special_tokens={"image_token": "<image>"})


def clip_images():
    return hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)


def llava():
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**VISION), text_config=hf.LlamaConfig(**TEXT), image_token_index=5
    )
    options = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    words = tokenizer()
    words.model_input_names = words.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    processor = hf.LlavaProcessor(clip_images(), words, chat_template=TEMPLATE, **options)
    return hf.LlavaForConditionalGeneration(config), processor


def wav2vec():
    convolutions = {"conv_dim": [8], "conv_stride": [400], "conv_kernel": [400], "num_conv_pos_embedding_groups": 2}
    config = hf.Wav2Vec2Config(**SIZES, **convolutions)
    return hf.Wav2Vec2ForSequenceClassification(config), hf.Wav2Vec2FeatureExtractor()


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=len(WORDS), **sizes)), tokenizer()


def bert(kind):
    return lambda: (kind(hf.BertConfig(**TEXT)), tokenizer())


MODELS = {
    "text-generation": lambda: (hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)), tokenizer()),
    "text2text-generation": t5,
    "text-classification": bert(hf.BertForSequenceClassification),
    "zero-shot-classification": bert(hf.BertForSequenceClassification),
    "token-classification": bert(hf.BertForTokenClassification),
    "feature-extraction": bert(hf.BertModel),
    "fill-mask": bert(hf.BertForMaskedLM),
    "audio-classification": wav2vec,
    "image-classification": lambda: (hf.ViTForImageClassification(hf.ViTConfig(**VISION)), clip_images()),
    "zero-shot-image-classification": lambda: (
        hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=VISION)),
        tokenizer(),
        clip_images(),
    ),
    "document-question-answering": lambda: (hf.LayoutLMForQuestionAnswering(hf.LayoutLMConfig(**TEXT)), tokenizer()),
    "image-text-to-text": llava,
}


def save(folder, parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def pipelines(tmp_path_factory):
    class Pipelines(dict):
        def __missing__(self, task):
            torch.manual_seed(0)
            folder = save(tmp_path_factory.mktemp(task), MODELS[task]())
            return self.setdefault(task, load_pipeline(folder, task, Properties(threads=torch.get_num_threads())))

    return Pipelines()


@pytest.fixture
def host():
    with MediaHost(FILES) as host:
        yield host


class Recorder:
    """Stands for a pipeline whose model needs a package that we lack, or that transformers does not have."""

    def __init__(self, task, model):
        self.task, self.model, self.seen = task, model, []

    def __call__(self, inputs, **parameters):
        self.seen.append(Path(inputs).read_bytes() if self.task == "video-classification" else (inputs, parameters))
        return {}


def body_of(content, content_type):
    item = Input()
    item.properties["content-type"] = content_type
    item.content.add("data", content)
    return item


def ask(pipeline, inputs, parameters=None, content_type=None, **options):
    """The result, or the error as a string."""
    body = inputs if content_type else json.dumps({"inputs": inputs, "parameters": parameters}).encode()
    configs = Properties.parse({key: str(value) for key, value in options.items()})
    parsed = parse_input_with_formatter(body_of(body, content_type or "application/json"), configs=configs)
    output = answer_with_pipeline(pipeline, configs, parsed, False)
    if output.stream_content:
        return list(output.stream_content)
    result = json.loads(output.content.value_at(0))
    return result if output.code == 200 else result["error"]


def chat(**part):
    return [{"role": "user", "content": [part, {"type": "text", "text": "a"}]}]


LABELS, SHORT = {"candidate_labels": ["a", "b"]}, {"max_new_tokens": 2}
QUESTION = {"question": "a", "word_boxes": [["b", [0, 0, 1, 1]]]}
# The task, the kind of media, its field, and the inputs and parameters that have it there.
PLACES = [
    ("audio-classification", "audio", "inputs", lambda x: (x, {})),
    ("audio-classification", "audio", "inputs.0", lambda x: ([x], {})),
    ("image-classification", "image", "inputs", lambda x: (x, {"top_k": 1})),
    ("image-classification", "image", "inputs.1", lambda x: ([data_url(PNG), x], {})),
    ("image-classification", "image", "parameters.images", lambda x: (data_url(PNG), {"images": x})),
    ("zero-shot-image-classification", "image", "inputs", lambda x: (x, LABELS)),
    ("document-question-answering", "image", "inputs", lambda x: (x, QUESTION)),
    ("document-question-answering", "image", "inputs.0.image", lambda x: ([QUESTION | {"image": x}], {})),
    ("image-text-to-text", "image", "inputs", lambda x: (x, SHORT | {"text": "<image> a"})),
    ("image-text-to-text", "image", "inputs.images.0", lambda x: ({"images": [x], "text": "<image> a"}, SHORT)),
    ("image-text-to-text", "image", "inputs.0.content.0.url", lambda x: (chat(type="image", url=x), SHORT)),
    ("image-text-to-text", "image", "inputs.0.content.0.image", lambda x: (chat(type="image", image=x), SHORT)),
]
# Places that are only tried on a recorder.
OTHER_PLACES = [
    *(
        (task, "image", "inputs", lambda x: (x, {}))
        for task in ("depth-estimation", "image-feature-extraction", "image-segmentation", "mask-generation")
    ),
    ("object-detection", "image", "inputs", lambda x: (x, {})),
    ("keypoint-matching", "image", "inputs.0.0", lambda x: ([[x, data_url(PNG)]], {})),
    ("zero-shot-object-detection", "image", "inputs.image", lambda x: (LABELS | {"image": x}, {})),
    ("zero-shot-audio-classification", "audio", "inputs", lambda x: (x, LABELS)),
    ("automatic-speech-recognition", "audio", "inputs", lambda x: (x, {})),
    ("video-classification", "video", "inputs", lambda x: (x, {})),
    ("decision", "image", "inputs.assets.a", lambda x: (json.dumps({"assets": {"a": {"data_base64": x}}}), {})),
    ("any-to-any", "audio", "parameters.audio.0", lambda x: ("a", {"audio": [x]})),
    ("any-to-any", "video", "inputs.videos.0.0", lambda x: ({"text": "a", "videos": [[x]]}, {})),
    ("any-to-any", "video", "inputs.0.0.content.0.path", lambda x: ([chat(type="video", path=x)], {})),
    (
        *("any-to-any", "image", "inputs.0.content.0.image_url"),
        lambda x: (chat(type="image_url", image_url={"url": x}), {}),
    ),
    ("text-to-audio", "audio", "inputs.0.content.0.audio", lambda x: (chat(type="audio", audio=x), {})),
    ("text-to-speech", "audio", "inputs.0.content.0.path", lambda x: (chat(type="audio", path=x), {})),
]


@pytest.mark.parametrize(("task", "kind", "field", "place"), PLACES)
def test_media_gives_what_it_gives_in_transformers_and_an_address_is_refused(
    pipelines, host, tmp_path, task, kind, field, place
):
    pipeline, text = pipelines[task], base64.b64encode(FILES[kind]).decode()
    (path := tmp_path / "file").write_bytes(FILES[kind])
    for address in (host.url(kind), str(path), path.as_uri()):
        assert ask(pipeline, *place(address)).startswith(f"{field}: ")
    assert not host.asked

    inputs, parameters = place(tone() / np.float32(2**15) if kind == "audio" else text)
    expected = json.dumps(pipeline(inputs, **parameters))
    for source in (text, f"data:{kind}/x;base64,{text}", host.url(kind)):
        result = ask(pipeline, *place(source), allowed_media_domains=host.address)
        assert json.dumps(result).replace(source, text) == expected


@pytest.mark.parametrize(("task", "kind", "field", "place"), OTHER_PLACES)
def test_no_other_task_is_given_an_address(pipelines, host, tmp_path, task, kind, field, place):
    pipeline = Recorder(task, pipelines["fill-mask"].model)
    (path := tmp_path / "file").write_bytes(FILES[kind])
    for address in (host.url(kind), str(path)):
        assert ask(pipeline, *place(address)).startswith(f"{field}: ")
    assert (pipeline.seen, host.asked) == ([], [])
    assert ask(pipeline, *place(host.url(kind)), allowed_media_domains=host.address) == {}
    assert (host.address in repr(pipeline.seen), host.asked) == (False, [f"/{kind}"])


def test_every_task_of_transformers_has_been_looked_at():
    text_only = {"ner", "sentiment-analysis", "table-question-answering"}
    assert set(get_supported_tasks()) <= {*MODELS, *text_only, *(place[0] for place in OTHER_PLACES)}


def test_media_as_the_body(pipelines):
    for task, content, content_type, decoded in (
        ("image-classification", PNG, "image/png", PICTURE),
        ("image-classification", saved(PICTURE, "BMP"), "application/octet-stream", PICTURE),
        ("audio-classification", SOUND, "audio/wav", tone() / np.float32(2**15)),
    ):
        assert ask(pipelines[task], content, content_type=content_type) == pipelines[task](decoded)


def test_a_playlist_is_no_video(pipelines, host):
    pipeline = Recorder("video-classification", pipelines["fill-mask"].model)
    assert "none of MP4" in ask(pipeline, f"#EXTM3U\n{host.url('video')}".encode(), content_type="video/mp4")
    ask(pipeline, VIDEO, content_type="video/mp4")
    assert pipeline.seen == [VIDEO]


def test_an_unknown_task_gets_nothing_that_looks_like_an_address(pipelines, host, tmp_path, monkeypatch):
    pipeline = Recorder("juggling", pipelines["fill-mask"].model)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    for address in (host.url("image"), str(tmp_path / "file"), "file"):
        assert ask(pipeline, {"a": [address]}).startswith("inputs.a.0: looks like")
        assert ask(pipeline, "a", {"b": {"c": address}}).startswith("parameters.b.c: looks like")
    assert "cannot be set" in ask(pipeline, "a", {"custom_generate": "b"})
    ask(pipeline, ["some text", data_url(PNG)], {"balls": 3})
    assert pipeline.seen == [(["some text", data_url(PNG)], {"balls": 3})]


def test_to_a_text_task_an_address_is_text(pipelines, host):
    for task, parameters in (
        ("text-classification", {"top_k": 2, "truncation": True, "return_all_scores": False}),
        ("zero-shot-classification", {"candidate_labels": ["/a", "b"], "hypothesis_template": "{{a}} {}"}),
        ("token-classification", {"aggregation_strategy": "simple", "stride": 128}),
        ("feature-extraction", {"tokenize_kwargs": {"padding": "max_length", "max_length": 20}}),
        ("text-generation", SHORT | {"do_sample": False, "num_beams": 2, "bad_words_ids": [[7]]}),
        ("image-text-to-text", SHORT),
    ):
        expected = json.loads(json.dumps(pipelines[task](host.url("image"), **parameters), default=float))
        assert ask(pipelines[task], host.url("image"), parameters) == expected
    assert not host.asked


@pytest.mark.parametrize(
    ("task", "inputs", "parameters", "refusal"),
    [
        *(
            ("text-generation", "a", {name: value}, f"parameters.{name}: {problem}")
            for name, value, problem in (
                ("custom_generate", "a", "cannot be set"),
                ("trust_remote_code", True, "cannot be set"),
                ("generation_config", {"num_beams": 2}, "cannot be set"),
                ("assistant_model", "a", "cannot be set"),
                ("output_attentions", True, "cannot be set"),
                ("cache_implementation", "quantized", "is not a parameter"),
                ("num_beams", 129, ".*option.max_n"),
                ("num_beams", "129", "must be a whole number"),
                ("num_return_sequences", 129, ".*option.max_n"),
                ("max_new_tokens", 10**6, ".*option.max_pipeline_tokens"),
                ("no_repeat_ngram_size", 10**6, ".*the limit is 1024"),
                ("num_workers", 2, ".*the limit is 1"),
                ("batch_size", 129, ".*option.max_n"),
                ("stop_sequences", ["a"] * 65, ".*option.max_stop_sequences"),
                ("stop_strings", ["a" * 600] * 2, ".*option.max_stop_length"),
                ("bad_words_ids", [[1]] * 3000, ".*option.max_pipeline_inputs"),
            )
        ),
        ("text-generation", "a", {"tokenizer_encode_kwargs": {"chat_template": "a"}}, ".*chat_template: cannot be"),
        ("text-generation", ["a"] * 20, {"num_beams": 20}, "parameters.num_beams: asks for 400 sequences"),
        ("text-generation", "a", {"num_beams": 100, "max_new_tokens": 400}, ".* 40000 tokens in all"),
        ("text-generation", "a " * 400, {"num_beams": 100}, "inputs: asks for 40200 tokens in all"),
        ("text-generation", "a " * 600, {}, "inputs: has 602 tokens.*option.max_model_len"),
        ("text-generation", chat(type="image", url="a"), {}, "inputs.0.content.0.url: this task takes no media"),
        ("text2text-generation", "a " * 5000, {}, "inputs: has 5002 tokens"),
        ("text2text-generation", "a " * 400, {"num_beams": 100}, "inputs: asks for 40200 tokens in all"),
        ("text2text-generation", ["a" * 10**5] + ["a"] * 99, {}, "inputs: asks for 10000000 characters"),
        ("text-classification", ["a"] * 2049, {}, "inputs: .*option.max_pipeline_inputs"),
        ("text-classification", {"text": ["a"] * 129}, {}, "inputs: .*option.max_n"),
        ("text-classification", {"text": "a", "max_length": 9}, {}, "inputs.max_length: is not a field"),
        ("text-classification", "a", {"padding": "max_length", "max_length": 10**6}, "parameters.max_length: "),
        ("token-classification", "a", {"stride": 509}, "parameters.stride: .*the limit is 384"),
        ("fill-mask", "[MASK]" * 20, {"top_k": 1000}, "parameters.top_k: asks for 20000 answers"),
        ("zero-shot-classification", ["a"] * 50, {"candidate_labels": "a," * 50}, "parameters.candidate_labels: "),
        ("zero-shot-classification", "a", LABELS | {"hypothesis_template": "{:>9999}"}, ".*template: must be text"),
        ("document-question-answering", "a", {"tesseract_config": "a"}, ".*tesseract_config: cannot be set"),
        ("image-text-to-text", "a", {"processor_kwargs": {"images": "a"}}, "parameters.processor_kwargs.images: "),
        ("image-text-to-text", "a", {"generate_kwargs": [["num_beams", 2]]}, ".*generate_kwargs: must be an object"),
        ("image-text-to-text", "a", {"images_kwargs": {"size": {"height": 9}}}, "parameters.images_kwargs.size: "),
        ("image-text-to-text", "a", {"do_resize": False}, "parameters.do_resize: is not a parameter"),
        ("image-classification", [data_url(PNG)] * 9, {}, "inputs.8: .*option.max_images"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_request_that_asks_too_much_is_refused_by_name(pipelines, task, inputs, parameters, refusal):
    assert re.match(refusal, ask(pipelines[task], inputs, parameters))


def test_limits_are_options_and_truncation_keeps_a_text_within_them(pipelines):
    classifier = pipelines["text-classification"]
    assert "label" in ask(classifier, "a " * 5000, {"truncation": True})[0]
    assert "option.max_pipeline_inputs" in ask(classifier, ["a"] * 3, max_pipeline_inputs=2)
    assert "option.max_prompt_tokens" in ask(classifier, "a a a", max_prompt_tokens=4)
    assert "12 tokens in all" in ask(pipelines["feature-extraction"], ["a"] * 4, max_pipeline_tokens=10)
    assert len(ask(pipelines["text-generation"], "a", SHORT | {"num_beams": 130}, max_n=130)) == 1


def test_streams_are_checked_too(pipelines):
    pipeline = pipelines["text-generation"]
    pipeline.tokenizer.pad_token = "[PAD]"
    assert len(ask(pipeline, "a", SHORT | {"min_new_tokens": 2}, enable_streaming=True)) == 2
    for inputs, parameters, cause in (("a", {"custom_generate": "a"}, "cannot be set"), ("a " * 600, {}, "602 tokens")):
        with pytest.raises(InvalidRequest, match=cause):
            ask(pipeline, inputs, parameters, enable_streaming=True)


def test_small_files_of_many_pixels(pipelines):
    pipeline, large = pipelines["image-classification"], saved(Image.new("1", (9000, 9000)))
    assert "option.max_image_pixels" in ask(pipeline, large, content_type="image/png")
    assert "pixels in all" in ask(pipeline, [data_url(PNG)] * 2, max_image_pixels=2000)
    assert "option.max_image_bytes" in ask(pipeline, PNG, content_type="image/png", max_image_bytes=10)


def test_bodies_that_would_unpack_without_bound():
    def npz(compression, megabytes):
        with (
            zipfile.ZipFile(file := io.BytesIO(), "w", compression, compresslevel=1) as archive,
            archive.open("a.npy", "w") as entry,
        ):
            np.save(entry, np.zeros(megabytes * 2**20, np.uint8))
        return file.getvalue()

    assert decode(body_of(npz(zipfile.ZIP_DEFLATED, 1), ""), "tensor/npz")["inputs"][0].shape == (2**20,)
    axes = b"\0\0\0\1\0\4NDAR\0\0\0\3\0\0\7default\0\4INT8" + struct.pack(">i", 65)
    for content, content_type, cause in (
        (npz(zipfile.ZIP_DEFLATED, 256), "tensor/npz", "unpacks to more than 268435456 bytes"),
        (npz(zipfile.ZIP_BZIP2, 1), "tensor/npz", "compressed in a way"),
        (struct.pack(">i", 10**6), "tensor/ndlist", "1000000 arrays; the limit"),
        (axes, "tensor/ndlist", "65 axes; the limit"),
        (b"inputs\n" + b"a\n" * 2**20, "text/csv", "more than 1048576 lines"),
    ):
        with pytest.raises(ValueError, match=cause):
            decode(body_of(content, content_type), content_type)


@pytest.mark.parametrize("task", ["image-classification", "text2text-generation"])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_weights_that_are_not_finite_fail_the_load(tmp_path, task, value):
    model, *others = MODELS[task]()
    list(model.parameters())[-1].data.view(-1)[0] = value
    with pytest.raises(LoadError, match="weights are not finite"):
        load_pipeline(save(tmp_path, [model, *others]), task, Properties(threads=torch.get_num_threads()))
