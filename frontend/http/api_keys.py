"""Who may call the server, if the operator has set keys."""

import hashlib
import logging

from frontend.config.keys import KeyEntry, KeysFile, hash_key
from frontend.config.server import ServerConfig
from frontend.failures import BadApiKey
from frontend.jobs.caller import Caller
from protocol.errors import LoadError

logger = logging.getLogger(__name__)


class ApiKeys:
    """Keys are found by their hashes, so the time of a look-up tells nothing of them."""

    def __init__(self, config: ServerConfig) -> None:
        self._path = config.path(config.settings.keys_file) if config.settings.keys_file else None
        self._given: dict[str, Caller] = {}
        for number, key in enumerate(config.api_keys, 1):
            entry = KeyEntry(name=f"key{number}", sha256=hash_key(key.encode()), role="admin")
            # A cache on disk outlives the order of the keys. The hash is slow, since a handler sees it.
            tenant = hashlib.scrypt(bytes.fromhex(entry.sha256), salt=b"tenant", n=2**13, r=8, p=1, dklen=16).hex()
            self._given.setdefault(entry.sha256, Caller(entry, tenant))
        self._callers = self._given
        self._read_file()

    def __bool__(self) -> bool:
        """A file with no keys left lets nobody in."""
        return bool(self._path or self._callers)

    def __len__(self) -> int:
        return len(self._callers)

    def reload(self) -> None:
        try:
            self._read_file()
        except LoadError as error:
            logger.error("%s. The keys stay as they were", error)

    def identify(self, authorization: bytes, api_key: bytes = b"") -> Caller:
        """`api_key` is the header `x-api-key`. Anthropic's clients may send both, with a placeholder in one."""
        scheme, _, bearer = authorization.strip().partition(b" ")
        offered = [*[bearer] * (scheme.lower() == b"bearer"), *filter(None, [api_key])]
        if not offered:
            raise BadApiKey("This server needs an API key, as in the header 'Authorization: Bearer KEY'")
        if not (caller := next(filter(None, map(self.find, offered)), None)):
            raise BadApiKey("The API key is wrong")
        return caller

    def find(self, key: bytes) -> Caller | None:
        return self._callers.get(hash_key(key))

    def find_tenant(self, tenant: str) -> Caller | None:
        return next((each for each in self._callers.values() if each.tenant == tenant), None)

    def _read_file(self) -> None:
        """A key that stays keeps what it has used."""
        if not self._path:
            return
        callers = {}
        for entry in KeysFile.read(self._path).keys:
            if entry.sha256 not in self._given:
                tenant = hash_key(f"tenant {entry.sha256}".encode())[:32]
                caller = callers[entry.sha256] = self._callers.get(entry.sha256) or Caller(entry, tenant)
                caller.entry = entry
        self._callers = callers | self._given
        logger.info("Read %d keys from %s", len(callers), self._path)
