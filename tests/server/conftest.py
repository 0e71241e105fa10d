import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import SMOL, SMOL_135M, Server

BYSTANDER = {"inputs": "Describe a harbour at night.", "parameters": {"max_new_tokens": 80, "details": True}}


@pytest.fixture(scope="session")
def smol():
    """The README's server: no arguments, in the repository's root, whose serving.properties names the 135M."""
    with Server(settings={} if SMOL == SMOL_135M else {"option.model_id": SMOL}) as server:
        yield server


@pytest.fixture(scope="session")
def bystander(smol):
    """A block during which another request runs, and must get exactly what it gets alone."""
    alone = smol.invoke(BYSTANDER).json()

    @contextlib.contextmanager
    def running():
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(smol.invoke, BYSTANDER)
            yield
            assert reply.result().json() == alone

    return running
