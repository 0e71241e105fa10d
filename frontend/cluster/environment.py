"""Which of the frontend's variables go to other machines. Secrets and paths of this one stay here."""

from collections.abc import Mapping

_CARRIED = (
    "HF_ENDPOINT",
    "HF_HUB_OFFLINE",
    "LANG",
    "ROLLSERVE_LOG_LEVEL",
    "TOKENIZERS_PARALLELISM",
    "TRANSFORMERS_OFFLINE",
    "TRANSFORMERS_VERBOSITY",
)
HUB_TOKEN = "HF_TOKEN"


def carried(environment: Mapping[str, str], *more: str) -> dict[str, str]:
    return {name: environment[name] for name in (*_CARRIED, *more) if name in environment}
