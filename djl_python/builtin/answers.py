"""The reply to a plain call or a dynamic batch, from an answer for each request."""

from djl_python.outputs import Output
from protocol.wire.batch import reply_header_key


def join_answers(answers: list[Output], is_batch: bool) -> Output:
    if not is_batch:
        return answers[0]
    output = Output()
    for position, answer in enumerate(answers):
        output.add(answer.content.value_at(0), "data", position)
        for name, value in (answer.properties | {"status": answer.code}).items():
            output.add_property(reply_header_key(position, name), value)
    return output
