import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import Server, wait_until

BYSTANDER = {"inputs": "Describe a harbour at night.", "parameters": {"max_new_tokens": 80, "details": True}}


@pytest.fixture(scope="session")
def smol(root_folder):
    """The README's server: no arguments, in the repository's root."""
    with Server(cwd=root_folder) as server:
        yield server


@pytest.fixture(scope="session")
def bystander(smol):
    """A block during which another request runs, and must get exactly what it gets alone."""
    alone = smol.invoke(BYSTANDER).json()

    @contextlib.contextmanager
    def running():
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(smol.invoke, BYSTANDER)
            wait_until(lambda: smol.metric("RunningRequests") or reply.done())
            yield
            assert reply.result().json() == alone

    return running
