"""Who may call the server, if the operator has set keys."""

import hashlib
import hmac
from collections.abc import Sequence

from frontend.failures import BadApiKey


class ApiKeys:
    def __init__(self, keys: Sequence[str]) -> None:
        # Digests have one length, so the time of a comparison does not tell a key's length either.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]
        # A cache on disk outlives the order of the keys. The hash is slow, since a handler sees it.
        self._tenants = [
            hashlib.scrypt(each, salt=b"tenant", n=2**13, r=8, p=1, dklen=16).hex() for each in self._digests
        ]

    def __len__(self) -> int:
        return len(self._digests)

    def identify(self, authorization: bytes, api_key: bytes = b"") -> str:
        """The caller's tenant: a name that stands for its key.

        `api_key` is the header `x-api-key`. Anthropic's clients may send both, with a placeholder in one.
        """
        scheme, _, bearer = authorization.strip().partition(b" ")
        offered = [*[bearer] * (scheme.lower() == b"bearer"), *filter(None, [api_key])]
        if not offered:
            raise BadApiKey("This server needs an API key, as in the header 'Authorization: Bearer KEY'")
        if not (number := next(filter(None, map(self.number_of, offered)), 0)):
            raise BadApiKey("The API key is wrong")
        return self._tenants[number - 1]

    def number_of(self, key: bytes) -> int:
        """0 if it is none of ours."""
        offered = hashlib.sha256(key.strip()).digest()
        matches = [hmac.compare_digest(offered, digest) for digest in self._digests]
        return matches.index(True) + 1 if any(matches) else 0
