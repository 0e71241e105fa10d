"""A handler that does no work: it echoes a plain call, and streams a fixed line in a rolling batch."""

from djl_python import Input, Output

LINE = '{"token": {"id": 1234, "text": " word", "log_prob": -0.25}}\n'
MORE, LAST = (Output.binary_encode({"data": LINE, "last": last}) for last in (False, True))

lines_left: list[int] = []


def echo(inputs: Input) -> Output | None:
    return None if inputs.is_empty() else Output().add(inputs.get_as_bytes())


def stream(inputs: Input) -> Output | None:
    if inputs.is_empty():
        return None
    if inputs.get_batch_size() > len(lines_left):
        lines_left.extend(int(item.get_as_bytes()) for item in inputs.get_batches()[len(lines_left) :])
    output = Output()
    for left in lines_left:
        output.add(MORE if left > 1 else LAST)
    lines_left[:] = [left - 1 for left in lines_left if left > 1]
    return output
