"""What users are told when their code raises."""

import sys
import traceback
from pathlib import Path
from types import ModuleType

from djl_python.other_engines import ADVICE
from protocol.errors import PARSE_FAILURE, LoadError

_OUT_OF_MEMORY_TYPES = "MemoryError", "OutOfMemoryError"
_OUT_OF_MEMORY_TEXTS = "CUDA error: out of memory", "No available memory for the cache blocks"
_OTHER_ENGINES = "vllm", "lmi_dist", "deepspeed", "fastertransformer", "tensorrt_llm_toolkit", "transformers_neuronx"


def status_of(error: BaseException) -> int:
    is_memory = type(error).__name__ in _OUT_OF_MEMORY_TYPES or any(text in str(error) for text in _OUT_OF_MEMORY_TEXTS)
    return 507 if is_memory else 424


def explain(error: BaseException) -> str:
    text = str(error) or type(error).__name__
    frames = traceback.extract_tb(error.__traceback__)
    if text.startswith("too many values to unpack (expected 3") and frames and _calls_get_next_token(frames[-1]):
        return (
            "Sequence.get_next_token() returns four values, not three. "
            f"In {Path(frames[-1].filename).name}, line {frames[-1].lineno}, write: "
            "token, index, first, last = sequence.get_next_token()"
        )
    return text


def explain_failed_load(error: BaseException) -> str:
    if not isinstance(error, LoadError):
        return f"The handler failed to load.{suggest_remedy(error)}\n{users_traceback(error)}"
    if "trust_remote_code=True" in str(error.__context__):
        return "The model comes with code of its own. If you trust it, set option.trust_remote_code=true"
    return str(error)


def suggest_remedy(error: BaseException) -> str:
    """For what a handler raises because it was written for DJL's image. Empty, or sentences that follow another."""
    missing = (error.name or "").partition(".")[0] if isinstance(error, ImportError) else ""
    if missing == "djl_python" or missing in _OTHER_ENGINES:
        return f" It uses a part of DJL Serving or of an engine that Rollserve replaces. {ADVICE}."
    if _is_gone_from_transformers(error):
        return (
            " If it was written for transformers 4, it may use what version 5 has removed. To run it on version 4, "
            "put a requirements.txt in the model's folder with this line: transformers<5"
        )
    if isinstance(error, ModuleNotFoundError) and missing:
        return f" To install the package that has {missing}, name it in a requirements.txt in the model's folder."
    return ""


def _is_gone_from_transformers(error: BaseException) -> bool:
    """A name, an argument or a task that it, or the Hub's library, does not know."""
    version = getattr(sys.modules.get("transformers"), "__version__", "")
    if version.startswith("4.") or not isinstance(error, ImportError | AttributeError | TypeError | KeyError):
        return False
    owner = getattr(error, "obj", None)
    places = [
        error.name if isinstance(error, ImportError) else None,
        owner.__name__ if isinstance(owner, ModuleType) else getattr(owner, "__module__", None),
        *(frame.f_globals.get("__name__") for frame, _ in list(traceback.walk_tb(error.__traceback__))[-1:]),
    ]
    return any(str(place).partition(".")[0] in ("transformers", "huggingface_hub") for place in places)


def _calls_get_next_token(frame: traceback.FrameSummary) -> bool:
    # A formatter may have wrapped the statement over several lines.
    lines = Path(frame.filename).read_bytes().splitlines() if Path(frame.filename).is_file() else []
    return b"get_next_token" in b"".join(lines[(frame.lineno or 1) - 1 :][:4])


def users_traceback(error: BaseException) -> str:
    """The traceback without the frames that lead from the worker's loop into the handler."""
    report = traceback.TracebackException.from_exception(error)
    plumbing = str(Path(__file__).with_name("worker")), "<frozen importlib"
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(plumbing)]
    return "".join(report.format()).rstrip()


def describe_parse_error(error: BaseException) -> str:
    return PARSE_FAILURE + explain(error)
