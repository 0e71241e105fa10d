"""A backend that "generates" the prompt's words backwards, one in each step, in LMI's request and reply schema.

curl localhost:8080/invocations -H 'Content-Type: application/json' -d '{"inputs": "one two three", "stream": true}'
"""

from djl_python import Input, Output
from djl_python.input_parser import parse_input_with_formatter
from djl_python.properties_manager.properties import Properties
from djl_python.request import Request
from djl_python.request_io import Token
from djl_python.rolling_batch.rolling_batch import RollingBatch, stop_on_any_exception
from djl_python.utils import rolling_batch_inference


class Reverser(RollingBatch):
    def __init__(self, configs: Properties) -> None:
        super().__init__(configs)
        self.words_left: dict[Request, list[str]] = {}

    def preprocess_requests(self, requests: list[Request]) -> dict[Request, list[str]]:
        return {request: str(request.input_text).split() or [""] for request in requests}

    @stop_on_any_exception
    def inference(self, new_requests: list[Request]) -> list[dict]:
        self.add_new_requests(new_requests)
        known = self.words_left | self.preprocess_requests(new_requests)
        self.words_left = {request: known[request] for request in self.active_requests}
        for request, words in self.words_left.items():
            word = words.pop()
            token = Token(id=len(words), text=f"{word} " if words else word, log_prob=0.0)
            request.set_next_token(token, last_token=not words, finish_reason=None if words else "eos_token")
        return self.postprocess_results()


backend = None


def handle(inputs: Input) -> Output | None:
    global backend
    if inputs.is_empty():
        backend = Reverser(Properties(**inputs.get_properties()))
        return None
    parsed = parse_input_with_formatter(inputs, configs=backend.configs, rolling_batch=backend)
    return rolling_batch_inference(parsed, inputs, Output(), backend)
