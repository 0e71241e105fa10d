"""Between the protocol's messages and the handler's `Input` and `Output`."""

import logging
from typing import Any

from djl_python.errors import explain, status_of, suggest_remedy, users_traceback
from djl_python.inputs import Input
from djl_python.outputs import Output, to_bytes
from djl_python.pair_list import PairList
from protocol.wire.messages import Content, Reply

logger = logging.getLogger(__name__)


def to_input(properties: dict[str, str], content: Content, as_bytearrays: bool = True) -> Input:
    """DJL's handlers expect bytearrays. They are copies, which hold up every stream if a body is large."""
    inputs = Input()
    inputs.properties.update(properties)
    values = [bytearray(value) if as_bytearrays else value for _, value in content]
    inputs.content = PairList([key for key, _ in content], values)
    return inputs


def to_reply(call_id: int, output: Any) -> Reply:
    if output is None:
        return Reply(id=call_id, code=204, message="No Content")
    if not isinstance(output, Output):
        raise TypeError(f"The handler must return an Output or None, not {type(output).__name__}")
    return Reply(
        id=call_id,
        code=output.code,
        message=str(output.message),
        properties={str(key): str(value) for key, value in output.properties.items()},
        content=[(key or "", to_bytes(value)) for key, value in output.content],
    )


def to_failure(call_id: int, error: Exception, message: str = "invoke handler failure") -> Reply:
    remedy = suggest_remedy(error)
    logger.error("The handler failed.%s\n%s", remedy, users_traceback(error))
    text = f"{explain(error).rstrip('.')}.{remedy}" if remedy else explain(error)
    return to_reply(call_id, Output().error(text, status_of(error), message))


def finalize(output: Any) -> None:
    try:
        if isinstance(output, Output):
            output.execute_finalize()
    except Exception as error:
        logger.error("The handler's finalizer failed.\n%s", users_traceback(error))
