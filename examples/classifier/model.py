"""Classify sentiment, several requests at a time.

curl localhost:8080/invocations -H 'Content-Type: text/plain' -d 'What a fine day'
"""

from transformers import pipeline

from djl_python import Input, Output

classifier = None


def handle(inputs: Input) -> Output | None:
    global classifier
    if inputs.is_empty():
        classifier = pipeline("text-classification", model=inputs.get_property("model_id"))
        return None

    # An exception would fail the whole batch, so no request's bytes may raise one.
    texts = [item.get_as_bytes().decode(errors="replace") for item in inputs.get_batches()]
    output = Output().add_property("Content-Type", "application/json")
    for index, result in enumerate(classifier(texts, batch_size=len(texts), truncation=True)):
        output.add_as_json(result | {"batch_size": len(texts)}, key="data", batch_index=index)
    return output
