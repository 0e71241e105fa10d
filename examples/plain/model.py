"""Count words.

curl localhost:8080/invocations -H 'Content-Type: text/plain' -d 'to be or not to be'
"""

from collections import Counter

from djl_python import Input, Output

settings: dict[str, str] = {}


def handle(inputs: Input) -> Output | None:
    if inputs.is_empty():
        # Only this first call carries the configuration. Later ones carry the request's headers.
        settings.update(inputs.get_properties())
        return None
    words = inputs.get_as_string().lower().split()
    common = Counter(words).most_common(int(settings["top_words"]))
    return Output().add_property("Content-Type", "application/json").add({"words": len(words), "common": dict(common)})
