"""Answers with everything that it was given.

The query field `sleep` delays it, `until` holds it until that file exists, and `exit` ends its process.
"""

import logging
import os
import time
from pathlib import Path

from djl_python import Output

configuration = {}


def describe(item):
    if item.contains_key("exit"):
        os._exit(9)
    time.sleep(float(item.get_as_string("sleep")) if item.contains_key("sleep") else 0)
    while item.contains_key("until") and not Path(item.get_as_string("until")).exists():
        time.sleep(0.01)
    if item.contains_key("log"):
        logging.getLogger("inspector").info(item.get_as_string("log"))
    return {
        "content": [[key, value.decode("latin-1")] for key, value in item.get_content()],
        "properties": item.get_properties(),
        "configuration": configuration,
        "pid": os.getpid(),
        "environment": {key: os.environ.get(key) for key in ("OMP_NUM_THREADS", "COLOUR")},
    }


def handle(inputs):
    if inputs.is_empty():
        print("the inspector is warm")
        return configuration.update(inputs.get_properties())
    output, items = Output().finalize(print, "finalised"), inputs.get_batches()
    if any(item.contains_key("fail") for item in items):
        return output.error("all of them", 422)
    for index, item in enumerate(items):
        if not item.contains_key("skip"):
            output.add(describe(item) | {"is_batch": inputs.is_batch()}, "data", index)
    return output


def other(inputs):
    return Output().add("the other function")
