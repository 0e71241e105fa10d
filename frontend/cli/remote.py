"""How commands ask a running server."""

import http.client
import json
import urllib.error
import urllib.request
from typing import Annotated, Any

import typer

from frontend.config.server import API_KEY_VARIABLE
from frontend.failures import error_in
from protocol.errors import LoadError

ServerUrl = Annotated[str, typer.Option(help="The server's root.")]
ApiKey = Annotated[str | None, typer.Option(envvar=API_KEY_VARIABLE, metavar="KEY", help="Sent as a bearer token.")]


def ask_server(url: str, api_key: str | None, path: str, body: Any = None) -> http.client.HTTPResponse:
    """The variable may list several keys, as for the server. The first is sent."""
    headers = {"Content-Type": "application/json"}
    headers |= {"Authorization": f"Bearer {api_key.partition(',')[0].strip()}"} if api_key else {}
    try:
        request = urllib.request.Request(url.rstrip("/") + path, body and json.dumps(body).encode(), headers)
        reply: http.client.HTTPResponse = urllib.request.urlopen(request)
    except urllib.error.HTTPError as error:
        text = error.read().decode(errors="replace")
        raise LoadError(error_in(text, text[:200]), error.code) from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise LoadError(f"No server answers at {url}: {getattr(error, 'reason', error)}") from None
    return reply
