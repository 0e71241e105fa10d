"""Whisper through HTTP, against transformers and faster-whisper in process. All decode greedily.

    .venv/bin/pip install faster-whisper
    .venv/bin/python -m benchmarks.speech [MODEL]

It needs `espeak-ng`. Each round has new sounds, so that no cache helps. All are told the language, since the peers
run their encoder again to detect it. Run it on an idle machine.
"""

import io
import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import ctranslate2
import faster_whisper
import numpy as np
import transformers

from djl_python.serving.speech.audio import decode_audio
from protocol.system.resources import core_budget
from tests.sounds import wav
from tests.support import ROOT, Server, in_parallel, model_folder

RATE = 16_000
WORKLOADS = {"One clip": (1, 2, 7), "Four at once": (4, 2, 3), "A long one": (1, 8, 3)}  # clips, sentences, rounds
SENTENCES = re.findall(r"[A-Z][^.]+\.", (ROOT / "benchmarks" / "paragraphs.txt").read_text())


def speak(first, count, speed):
    text = " ".join(SENTENCES[(first + index) % len(SENTENCES)] for index in range(count))
    sound = subprocess.run(["espeak-ng", "-s", str(speed), "--stdout", text], capture_output=True, check=True).stdout
    return (decode_audio("", sound, RATE, 600).clip(-1, 0.999) * 2**15).astype(np.int16)


def by_transformers(model, processor, clips):
    """Several clips are one batch."""
    is_long = len(clips[0]) > 30 * RATE
    whole = {"truncation": False, "padding": "longest"} if is_long else {}
    features = processor([clip / np.float32(2**15) for clip in clips], sampling_rate=RATE, return_tensors="pt", **whole)
    tokens = model.generate(features.input_features, language="en", return_timestamps=is_long)
    return [text.strip() for text in processor.batch_decode(tokens, skip_special_tokens=True)]


def by_faster_whisper(model, clips):
    """It batches only the pieces of one sound, so clips go one after another."""
    settings = {"beam_size": 1, "temperature": 0, "condition_on_previous_text": False, "no_speech_threshold": None}
    answers = (
        model.transcribe(io.BytesIO(wav(clip)), "en", without_timestamps=len(clip) <= 30 * RATE, **settings)[0]
        for clip in clips
    )
    return ["".join(segment.text for segment in segments).strip() for segments in answers]


def by_us(server, clips):
    post = partial(server.http.post, "/v1/audio/transcriptions")
    return in_parallel(lambda clip: post(files={"file": wav(clip)}, data={"language": "en"}).json()["text"], clips)


def timed(way, clips):
    time.sleep(0.3)  # for the other side's threads to stop spinning
    start = time.perf_counter()
    return way(clips), time.perf_counter() - start


def summarize(results, way):
    same = [a == b for each in results for a, b in zip(each[way][0], each["transformers"][0], strict=True)]
    peers = "transformers", way.replace("ours", "faster-whisper")
    ratios = (sorted(each[other][1] / each[way][1] for each in results) for other in peers)
    shown = " and ".join(f"{statistics.median(each):.2f} ({each[0]:.2f} to {each[-1]:.2f})" for each in ratios)
    seconds = statistics.median(each[way][1] for each in results)
    return f"{seconds:.2f} s, {shown} times the peers; {sum(same)} of {len(same)} texts are transformers'"


def main(model_id="openai/whisper-base"):
    transformers.logging.set_verbosity_error()
    folder = model_folder(model_id)
    reference = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder)
    with (
        tempfile.TemporaryDirectory() as converted,
        Server(model_id) as exact,
        Server(model_id, settings={"option.quantize": "int8"}) as rounded,
    ):
        copied = ["tokenizer.json", "preprocessor_config.json"]
        ctranslate2.converters.TransformersConverter(str(folder), copy_files=copied).convert(converted, force=True)
        peer = partial(faster_whisper.WhisperModel, converted, "cpu", cpu_threads=core_budget())
        ways = {
            "transformers": partial(by_transformers, reference, transformers.AutoProcessor.from_pretrained(folder)),
            "faster-whisper": partial(by_faster_whisper, peer(compute_type="float32")),
            "ours": partial(by_us, exact),
            "faster-whisper, int8": partial(by_faster_whisper, peer(compute_type="int8")),
            "ours, int8": partial(by_us, rounded),
        }
        for run in ways.values():
            run([speak(0, 1, 120)])
        for name, (clips, sentences, rounds) in WORKLOADS.items():
            sounds = [
                [speak(turn * clips + at, sentences, 150 + clips + turn) for at in range(clips)]
                for turn in range(rounds)
            ]
            print(f"{name}, of {statistics.mean(len(each[0]) for each in sounds) / RATE:.0f} s:")
            results = [{way: timed(run, each) for way, run in ways.items()} for each in sounds]
            for way in ways:
                print(f"  {way}: {summarize(results, way)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
