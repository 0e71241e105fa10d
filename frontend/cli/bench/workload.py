"""What is asked: prompts, lengths and pictures, all following from the seed."""

import base64
import io
import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from typer import BadParameter

from frontend.cli.bench.plan import BenchPlan

# Each is one token in the vocabularies in common use, so a count of words is close to a count of tokens.
_WORDS = (
    "air art bank bed bird blue boat book box car cat city cold cup dark day dog door early east eye face farm fast "
    "field fire fish floor food game glass gold good green ground hand hard head heart hill home horse house ice key "
    "king land large late light line long map money moon music name new night north old open page paper park plant "
    "rain red river road rock room sea ship short sky small snow song sound south star stone story street sun table "
    "time town train tree voice wall warm water west white wind window wood word work world year young"
)


class BenchRequest(NamedTuple):
    texts: list[str]  # one, but for embeddings
    new_tokens: int
    seed: int
    image: str | None  # as a data URL


class Workload:
    def __init__(self, plan: BenchPlan) -> None:
        self._plan, self._words = plan, _WORDS.split()
        self._lines = read_prompts(plan.prompt_file) if plan.prompt_file else []
        random.Random(plan.seed).shuffle(self._lines)
        # Levels go on through the file, or each would find the last one's prompts in the server's cache.
        self._next_lines = itertools.cycle(self._lines)
        self._images = [_read_image(file) for file in plan.images]

    def tasks(self, stage: str, count: int) -> Iterator[BenchRequest]:
        """Each `stage` has random numbers of its own."""
        plan, chance = self._plan, random.Random(f"{self._plan.seed} {stage}")
        for _ in range(count):
            texts = [self._text(chance) for _ in range(plan.texts_per_request)]
            yield BenchRequest(texts, chance.choice(plan.output_tokens), chance.getrandbits(31), self._image(chance))

    def _text(self, chance: random.Random) -> str:
        if self._lines:
            return next(self._next_lines)
        return " ".join(chance.choices(self._words, k=chance.choice(self._plan.input_tokens)))

    def _image(self, chance: random.Random) -> str | None:
        if self._images:
            return chance.choice(self._images)
        if not (size := self._plan.image_size):
            return None
        squares, file = Image.frombytes("RGB", (8, 8), chance.randbytes(8 * 8 * 3)), io.BytesIO()
        squares.resize((size, size), Image.Resampling.NEAREST).save(file, "PNG", compress_level=1)
        return _data_url("image/png", file.getvalue())


def read_prompts(file: Path) -> list[str]:
    try:
        text = file.read_text("utf-8-sig")
    except OSError as error:
        raise BadParameter(f"cannot read {file}: {error.strerror}", param_hint="--prompts") from None
    except UnicodeError as error:
        raise BadParameter(f"{file} must be saved as UTF-8: {error}", param_hint="--prompts") from None
    if not (prompts := [prompt for line in text.split("\n") if (prompt := line.strip())]):
        raise BadParameter(f"{file} holds no prompt", param_hint="--prompts")
    return prompts


def _read_image(file: Path) -> str:
    try:
        with Image.open(file) as picture:
            return _data_url(picture.get_format_mimetype() or "", file.read_bytes())
    except (OSError, Image.DecompressionBombError) as error:
        raise BadParameter(f"cannot read {file}: {error}", param_hint="--image") from None


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
