"""Tiny vision-language models of each family, on each runner, against their own processor and `generate`."""

import pytest
import torch
import transformers

from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.serving.vision.loading import load_image_encoder
from djl_python.serving.vision.sources import decode, fetch
from protocol.config.media import ImageLimits, ImageSource
from protocol.errors import InvalidRequest
from tests.djl_python.engine.models import TINY, assert_equals_generate, greedy, open_engine, randomize
from tests.pictures import data_url, drawing, saved

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"image_size": 32, "patch_size": 4}
CROPPED = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
GRID = {"image_grid_pinpoints": [[32, 64], [64, 32]]}
CLIP = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}


def save_model(folder, family, smol_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol_folder)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>", "<fake_token_around_image>"]})
    if family == "idefics3":
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        processor, more = transformers.Idefics3Processor(images, tokenizer, image_seq_len=16), {"pad_token_id": 2}
    elif family == "llava":
        processor, more = (
            transformers.LlavaProcessor(transformers.CLIPImageProcessorPil(**CROPPED), tokenizer, **CLIP),
            {},
        )
    else:
        images = transformers.LlavaNextImageProcessorPil(**CROPPED, **GRID)
        processor, more = transformers.LlavaNextProcessor(images, tokenizer, **CLIP), GRID
    text = TINY | {"model_type": "llama", "vocab_size": 49200, "max_position_embeddings": 1024}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=dict(TOWER), **more)
    config.image_token_id = tokenizer.convert_tokens_to_ids("<image>")
    torch.manual_seed(0)
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    model.bfloat16().save_pretrained(folder)
    processor.save_pretrained(folder)
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32), processor


@pytest.mark.parametrize(
    ("family", "runner"),
    [
        ("idefics3", "kernels"),
        ("idefics3", "packed"),
        ("idefics3", "device"),
        ("llava", "kernels"),
        ("llava", "own_cache"),
        ("llava_next", "kernels"),
    ],
)
def test_prompts_with_images_among_others(tmp_path, smol_folder, family, runner):
    model, processor = save_model(tmp_path, family, smol_folder)
    circle, square = drawing("ellipse", "red", (90, 50)), drawing("rectangle", "blue", (90, 50))
    prompts = [("Look: <image> What?", [circle]), ("Look: <image> What?", [square]), ("No picture", [])]
    prompts.append(("Look: <image> or\n<image>?", [circle, square]))
    image_encoder = load_image_encoder(Checkpoint(tmp_path), ImageLimits(), threads=1)
    with open_engine(tmp_path, runner=runner, max_rolling_batch_prefill_tokens=50) as engine:
        picks = {}
        for text, images in prompts:
            (request,) = greedy([processor.tokenizer.encode(text)], 6)
            sources = [ImageSource("image", data_url(saved(image))) for image in images]
            request, pictures = (
                image_encoder.encode(request.model_copy(update={"images": sources}), engine.limits)
                if images
                else (request, ())
            )
            picks[engine.add(request, images=pictures)[0]] = []
        while not engine.is_idle:
            for result in engine.step():
                picks[result.sequence].append(result.sampled)
        assert bool(engine.scheduler.tokens_reused) == (runner != "own_cache")

    for (text, images), (sequence, answer) in zip(prompts, picks.items(), strict=True):
        inputs = dict(processor(text=text, images=images or None, return_tensors="pt"))
        assert inputs.pop("input_ids")[0].tolist() == sequence.request.prompt_ids
        del inputs["attention_mask"]
        with torch.inference_mode():
            assert_equals_generate(model, [sequence.request], [answer], **inputs)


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
