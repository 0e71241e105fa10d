import pytest
from hypothesis import settings

from tests.support import GPT2, SMOL, model_folder

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def smol_folder():
    return model_folder(SMOL)


@pytest.fixture(scope="session")
def gpt2_folder():
    return model_folder(GPT2)
