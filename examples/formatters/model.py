"""With no `handle` here, the built-in engine serves the model, between these two functions.

curl localhost:8080/invocations -H 'Content-Type: application/json' -d '{"q": "What is the capital of France?"}'
"""

import json

from djl_python import Input
from djl_python.input_parser import input_formatter
from djl_python.output_formatter import output_formatter
from djl_python.request_io import TextGenerationOutput, TextInput


@input_formatter
def read_question(input_item: Input, **kwargs) -> TextInput:
    body = input_item.get_as_json()
    messages = [{"role": "user", "content": body["q"]}]
    prompt = kwargs["tokenizer"].apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return TextInput(input_text=prompt, parameters={"max_new_tokens": 40, "stream": body.get("stream", False)})


@output_formatter
def shout(request_output: TextGenerationOutput) -> str:
    sequence = request_output.sequences[request_output.best_sequence_index]
    if request_output.input.parameters["stream"]:
        token, _index, _first, _last = sequence.get_next_token()
        return token.text.upper()
    answer = "".join(token.text for token in sequence.tokens)
    return json.dumps({"answer": answer.upper()}) if request_output.finished else ""
