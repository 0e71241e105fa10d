"""A plain handler whose behaviour the request chooses."""

import itertools
import os
import time

from djl_python import Output
from djl_python.progress import report_progress


def twice_then_fail():
    yield from "ab"
    raise RuntimeError("the stream broke")


def handle(inputs):
    if inputs.is_empty():
        return None
    match inputs.get_as_json():
        case "nothing":
            return None
        case "wrong type":
            return "text"
        case "raise":
            raise RuntimeError("boom")
        case "memory":
            raise MemoryError
        case "exit":
            os._exit(9)
        case "stream":
            return Output().add_stream_content(iter(["a", "é"]))
        case "broken stream":
            return Output().add_stream_content(twice_then_fail())
        case "endless stream":
            return Output().add_stream_content(time.sleep(0.01) or count for count in itertools.count())
        case {"busy": seconds}:
            for _ in range(int(seconds * 10)):
                time.sleep(0.1)
                report_progress()
    return Output(201).add_property("X-Note", "a\r\nSet-Cookie: b").add({"properties": inputs.get_properties()})
