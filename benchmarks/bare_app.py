"""The least that an ASGI app can do to give the replies of `idle_handler`."""

import asyncio

LINE = b'{"token": {"id": 1234, "text": " word", "log_prob": -0.25}}\n'


async def app(scope, receive, send):
    body = (await receive())["body"]
    if scope["query_string"] == b"":
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(body))]})
        await send({"type": "http.response.body", "body": body})
        return
    await send({"type": "http.response.start", "status": 200, "headers": []})
    for left in range(int(body), 0, -1):
        await send({"type": "http.response.body", "body": LINE, "more_body": left > 1})
        await asyncio.sleep(0)  # so that the streams take turns, as they would in any server
