"""Who may call the server, if the operator has set keys."""

import hashlib
import hmac
from collections.abc import Sequence

from frontend.failures import BadApiKey


class ApiKeys:
    def __init__(self, keys: Sequence[str]) -> None:
        # Digests have one length, so the time of a comparison does not tell a key's length either.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    def __bool__(self) -> bool:
        return bool(self._digests)

    def identify(self, authorization: bytes) -> str:
        """The caller's tenant: the number of its key, which tells a handler nothing about the key."""
        scheme, _, key = authorization.strip().partition(b" ")
        offered = hashlib.sha256(key.strip()).digest()
        matches = [hmac.compare_digest(offered, digest) for digest in self._digests]
        if scheme.lower() != b"bearer":
            raise BadApiKey("This server needs an API key, as in the header 'Authorization: Bearer KEY'")
        if not any(matches):
            raise BadApiKey("The API key is wrong")
        return str(matches.index(True) + 1)
