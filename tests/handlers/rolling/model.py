"""A rolling handler that knows only positions and does what each request's script says.

A request is {"script": [action, ...]}, one action for each step. Text is sent as data. If the variable STEP_LOG
names a file, every call is recorded there.
"""

import json
import os
import time
from pathlib import Path

from djl_python import Output

active = []


def record(inputs):
    content = {key: value.decode() for key, value in inputs.get_content()}
    with Path(os.environ.get("STEP_LOG", os.devnull)).open("a") as log:
        print(json.dumps({"properties": inputs.get_properties(), "content": content}), file=log)


def perform(action, last, output):
    match action:
        case {"until": path}:
            while not Path(path).exists():
                time.sleep(0.005)
        case {"sleep": seconds}:
            time.sleep(seconds)
        case {"raise": message}:
            raise RuntimeError(message)
        case {"exit": status}:
            os._exit(status)
        case {"property": [key, value]}:
            output.add_property(key, value)
        case {"item": fields}:
            return Output.binary_encode(fields)
        case {"raw": text}:
            return text
        case {"size": size}:
            return Output.binary_encode({"data": "x" * size, "last": last})
        case {"extra": _}:
            output.add(Output.binary_encode({"data": "", "last": False}))
    return Output.binary_encode({"data": action if isinstance(action, str) else "", "last": last})


def handle(inputs):
    record(inputs)
    if inputs.is_empty():
        return None
    if inputs.get_property("reset_rollingbatch"):
        active.clear()
    active.extend(item.get_as_json()["script"] for item in inputs.get_batches()[len(active) :])
    output = Output()
    for index, script in enumerate(active):
        action = script.pop(0)
        output.add(perform(action, not script, output), batch_index=index)
    active[:] = filter(None, active)
    return output
