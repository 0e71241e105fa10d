"""Count down, for many clients at once. A session remembers how often its client has asked.

curl localhost:8080/invocations -H 'Content-Type: application/json' -d '{"from": 3}'
curl -i localhost:8080/invocations -H 'Content-Type: application/json' -d '{"requestType": "NEW_SESSION"}'
"""

import asyncio
from collections.abc import AsyncIterator

from djl_python import Input, Output, SessionManager
from djl_python.async_utils import create_non_stream_output, create_stream_chunk_output

SESSION_HEADER = "X-Amzn-SageMaker-Session-Id"

sessions = None


async def count_down(start: int, visits: int) -> AsyncIterator[Output]:
    for number in range(start, -1, -1):
        await asyncio.sleep(0.1)
        yield create_stream_chunk_output({"number": number, "visits": visits}, last_chunk=number == 0)


async def handle(inputs: Input) -> Output | AsyncIterator[Output] | None:
    global sessions
    if inputs.is_empty():
        sessions = SessionManager(inputs.get_properties())
        return None

    body = inputs.get_as_json()
    if body.get("requestType") == "NEW_SESSION":
        return create_non_stream_output({"result": "created"}, {SESSION_HEADER: sessions.create_session().session_id})
    if not isinstance(body.get("from"), int):
        return create_non_stream_output("", error="from: must be an integer", code=400)

    visits = 1
    if session := sessions.get_session(inputs.get_property(SESSION_HEADER)):
        session.put("visits", visits := session.get("visits", 0) + 1)
    return count_down(body["from"], visits)
