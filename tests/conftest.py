import contextlib
import gc
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from hypothesis import settings

from tests.support import GPT2, ROOT, SMOL, Server, copy_with_chat_model, model_folder, wait_until

BYSTANDER = {"inputs": "Describe a harbour at night.", "parameters": {"max_new_tokens": 80, "details": True}}

gc.set_threshold(100_000)  # collections over all that torch and transformers import take much of a run
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the tests expect the CPU. `benchmarks.gpu` checks a GPU.
# Triton's own functions are made for its interpreter only if it is asked for on import, which torch may do at any time.
with mock.patch.dict(os.environ, TRITON_INTERPRET="1"), contextlib.suppress(ImportError):
    import triton  # noqa: F401


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"Chat model: {SMOL}")


@pytest.fixture(scope="session")
def smol_folder():
    return model_folder(SMOL)


@pytest.fixture(scope="session")
def root_folder(tmp_path_factory):
    """Stands for the repository's root, where `rollserve` finds its serving.properties."""
    return copy_with_chat_model(ROOT, tmp_path_factory.mktemp("root"))


@pytest.fixture(scope="session")
def gpt2_folder():
    return model_folder(GPT2)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory, smol_folder):
    """Random weights under SmolLM2's tokenizer, for the real engine where what it says does not matter."""
    from tests.djl_python.engine.models import save_tiny_model

    folder = save_tiny_model(tmp_path_factory.mktemp("tiny"), "llama", vocab_size=49152, max_position_embeddings=8192)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smol_folder / name, folder)
    return folder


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


@pytest.fixture(scope="session")
def scripted(tmp_path_factory, smol_folder):
    """It also has an embedder and a reranker, and needs a key."""
    from tests.scripted import serve_scripted

    with serve_scripted(tmp_path_factory.mktemp("scripted"), smol_folder) as server:
        yield server
