"""Tiny vision-language models of each family, on each runner, against their own processor and `generate`."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.serving.hub import locate_model
from djl_python.serving.vision.loading import load_image_encoder
from djl_python.serving.vision.sources import decode, fetch
from protocol.config.gguf_names import choose_mmproj
from protocol.config.media import ImageLimits, ImageSource
from protocol.config.settings import Options
from protocol.errors import InvalidRequest, LoadError
from tests.djl_python.engine.models import assert_equals_generate, greedy, open_engine
from tests.djl_python.serving.vision_models import reference_inputs, save_vision_model, write_gguf
from tests.pictures import data_url, drawing, saved
from tests.support import SMOL_VLM, Server, model_folder

THOROUGH = pytest.mark.thorough
CIRCLE, SQUARE = drawing("ellipse", "red", (90, 50)), drawing("rectangle", "blue", (40, 70))
PROMPTS = [("Look: @ What?", [CIRCLE]), ("Look: @ What?", [SQUARE]), ("No picture", [])]
PROMPTS.append(("Look: @ What? Or\n@?", [CIRCLE, SQUARE]))


def answer_all(folder, processor, **options):
    """All prompts share steps, which are shorter than some of the images."""
    with open_engine(folder, max_rolling_batch_prefill_tokens=50, **options) as engine:
        image_encoder = load_image_encoder(Checkpoint(folder), ImageLimits(), Options(**options), engine)
        picks = {}
        for text, images in PROMPTS:
            (request,) = greedy([processor.tokenizer.encode(text.replace("@", image_encoder.placeholder))], 6)
            request = request.model_copy(
                update={"images": [ImageSource("image", data_url(saved(each))) for each in images]}
            )
            request, pictures = image_encoder.encode(request, engine.limits) if images else (request, ())
            picks[engine.add(request, images=pictures)[0]] = []
        while not engine.is_idle:
            for result in engine.step():
                picks[result.sequence].append(result.sampled)
        assert bool(engine.scheduler.tokens_reused) == (options["runner"] != "own_cache")
    return picks


@torch.inference_mode()
def assert_as_in_transformers(model, processor, picks):
    for (text, images), (sequence, answer) in zip(PROMPTS, picks.items(), strict=True):
        inputs = reference_inputs(model, processor, text.replace("@", processor.image_token), images)
        assert inputs.pop("input_ids")[0].tolist() == sequence.request.prompt_ids
        del inputs["attention_mask"]
        assert_equals_generate(model, [sequence.request], [answer], **inputs)


@pytest.mark.parametrize(
    ("family", "runner"),
    [
        ("idefics3", "packed"),
        pytest.param("idefics3", "device", marks=THOROUGH),
        ("llava", "kernels"),
        pytest.param("llava", "own_cache", marks=THOROUGH),
        ("llava_next", "kernels"),
    ],
)
def test_prompts_with_images_among_others(tmp_path, smol_folder, family, runner):
    model, processor = save_vision_model(tmp_path, family, smol_folder)
    assert_as_in_transformers(model, processor, answer_all(tmp_path, processor, runner=runner))


@pytest.mark.parametrize(
    "family",
    [
        *("idefics3", "gemma3", "qwen2_5_vl", "qwen3_vl"),
        *(pytest.param(family, marks=THOROUGH) for family in ("qwen2_vl", "qwen3_vl_moe", "qwen3_5")),
    ],
)
def test_a_folder_and_a_gguf_file_with_its_mmproj(tmp_path, smol_folder, family):
    model, processor = save_vision_model(tmp_path, family, smol_folder)
    files = write_gguf(tmp_path / "gguf", model, processor, tmp_path)
    for folder in (tmp_path, locate_model(files, Options())):
        assert_as_in_transformers(model, processor, answer_all(folder, processor, runner="kernels"))


@THOROUGH
def test_experts_as_transformers_4_saved_them(tmp_path, smol_folder):
    model, processor = save_vision_model(tmp_path, "qwen3_vl_moe", smol_folder)
    weights = load_file(path := tmp_path / "model.safetensors")
    save_file(
        {name: each.mT.contiguous() if ".experts." in name else each.clone() for name, each in weights.items()}, path
    )
    config = json.loads((tmp_path / "config.json").read_text()) | {"transformers_version": "4.57.0"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_as_in_transformers(model, processor, answer_all(tmp_path, processor, runner="kernels"))


@THOROUGH
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_a_chat_with_a_picture_through_the_server(tmp_path, smol_folder, family):
    model, processor = save_vision_model(tmp_path, family, smol_folder)
    parts = "{% for part in messages[0].content %}{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}"
    (template := tmp_path / "parts.jinja").write_text(parts.replace("IMAGE", processor.image_token))
    inputs = reference_inputs(model, processor, f"{processor.image_token} What?", [CIRCLE])
    answer = model.generate(**inputs, max_new_tokens=5, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    for folder in (tmp_path, write_gguf(tmp_path / "gguf", model, processor, tmp_path)):
        with Server(folder, settings={"option.chat_template": template}) as server:
            assert ask_about(server, CIRCLE, " What?", 5) == processor.tokenizer.decode(answer)


@THOROUGH
def test_trained_weights_in_a_gguf_file_with_its_mmproj(tmp_path):
    model = transformers.AutoModelForImageTextToText.from_pretrained(source := model_folder(SMOL_VLM))
    processor = transformers.AutoProcessor.from_pretrained(source)
    settings = {"option.mm_processor_kwargs": '{"do_image_splitting": false}'}
    (template := tmp_path / "chat.jinja").write_text(processor.chat_template)
    files = write_gguf(tmp_path / "gguf", model.float(), processor, source)
    with Server(files, settings=settings | {"option.chat_template": template}) as server:
        for picture, colour in ((CIRCLE, "red"), (SQUARE, "blue")):
            assert colour in ask_about(server, picture, "What colour is this shape?", 12).lower()


def ask_about(server, picture, question, tokens):
    parts = [{"type": "image_url", "image_url": {"url": data_url(saved(picture))}}, {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": tokens, "temperature": 0}
    reply = server.http.post("/v1/chat/completions", json=body)
    assert reply.is_success, reply.text + server.log
    return reply.json()["choices"][0]["message"]["content"]


def test_an_mmproj_that_does_not_fit(tmp_path, smol_folder, caplog):
    model, processor = save_vision_model(tmp_path, "qwen3_vl", smol_folder)
    files = write_gguf(tmp_path / "gguf", model, processor, tmp_path)
    checkpoint, whole = Checkpoint(locate_model(files, Options())), (tower := files / "mmproj-F16.gguf").read_bytes()
    with open_engine(checkpoint.folder) as engine:
        assert load_image_encoder(checkpoint, ImageLimits(), Options(mmproj="none"), engine) is None
        for damaged, cause in (
            (whole[:-100], "cut short"),
            (whole.replace(b"qwen3vl_merger", b"qwen2vl_merger"), "for another model than this qwen3vl"),
            (whole.replace(b"qwen3vl_merger", b"something_else"), "its projector is 'something_else'"),
            (whole.replace(b"blk.1.ln2.bias", b"blk.1.ln9.bias"), "has no model.visual.blocks.1.norm2.bias"),
        ):
            tower.write_bytes(damaged)
            with pytest.raises(LoadError, match=cause):
                load_image_encoder(checkpoint, ImageLimits(), Options(mmproj=tower.name), engine)
            assert load_image_encoder(checkpoint, ImageLimits(), Options(), engine) is None
            assert cause in caplog.messages[-1]


def test_the_mmproj_beside_a_model_is_taken_if_there_is_no_doubt():
    assert choose_mmproj(["a-Q4_K_M.gguf", "mmproj-a-Q8_0.gguf", "mmproj-a-f16.gguf"]) == "mmproj-a-f16.gguf"
    assert choose_mmproj(["mmproj-F32.gguf", "mmproj-BF16.gguf", "._mmproj-x.gguf"]) == "mmproj-BF16.gguf"
    assert choose_mmproj(["mmproj-a-f16.gguf", "mmproj-b-f16.gguf"]) is choose_mmproj(["a.gguf"]) is None


@pytest.mark.parametrize("form", ["PNG", "JPEG", "GIF", "WEBP", "TIFF"])
def test_each_format_is_read(form):
    image = decode(ImageSource("image", ""), saved(drawing("ellipse", "red"), form), ImageLimits())
    assert (image.mode, image.size) == ("RGB", (240, 200))
    assert image.getpixel((120, 100)) == pytest.approx((255, 0, 0), abs=3)


def test_a_photograph_is_turned_upright():
    exif = (image := drawing("ellipse", "red")).getexif()
    exif[0x112] = 6
    assert decode(ImageSource("image", ""), saved(image, "JPEG", exif=exif), ImageLimits()).size == (200, 240)


def test_no_host_is_allowed_unless_listed(monkeypatch):
    monkeypatch.setattr("aiohttp.ClientSession", None)  # so that nothing can be fetched
    for listed in ("", "images.test"):
        with pytest.raises(InvalidRequest, match=r"'images\.test:81' is not in option"):
            fetch(ImageSource("image", "http://images.test:81/"), ImageLimits(allowed_media_domains=listed))
    for listed in (" A.test ,[::1]:81", '["a.test", "[::1]:81"]'):
        assert ImageLimits(allowed_media_domains=listed).allowed_hosts == {"a.test", "[::1]:81"}


def test_markup_is_split_in_one_pass():
    limits = ImageLimits(max_images=2)
    assert limits.split_markup("f", "a![](x)b![alt](y)![](z)![](", "*") == (
        "a*b![alt](y)*![](",
        [("f", "x"), ("f", "z")],
    )
    assert limits.split_markup("f", text := "![](" * 10**6, "*") == (text, [])
    with pytest.raises(InvalidRequest, match="more than 2 images"):
        limits.split_markup("f", "![]()" * 10**6, "*")
