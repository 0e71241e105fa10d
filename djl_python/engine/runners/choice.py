"""Choose the fastest runner that serves a model correctly. torch takes seconds to import, so that waits for a need."""

import importlib.util
import logging
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from djl_python.engine.errors import Unsupported
from djl_python.engine.kernels.thread_pool import ThreadPool
from djl_python.engine.models.families import describe
from djl_python.engine.runner import Runner
from djl_python.engine.runners.encoder_decoder import EncoderDecoderRunner
from djl_python.engine.runners.kernel_runner import KernelRunner
from djl_python.engine.weights.checkpoint import GGUF_KEY, Checkpoint
from djl_python.engine.weights.quantization_config import method_of
from djl_python.progress import Report
from protocol.config.settings import QUANTIZED_BY, DeviceOptions, Options
from protocol.errors import LoadError, shorten
from protocol.system.resources import cpu_budget, visible_gpus

logger = logging.getLogger(__name__)

ONE_RANK = "%s, but one rank serves, since %s"
_WAYS_TO_BATCH = {"packed": "packed", "own_cache": "own cache", "device": "packed, in torch"}
# Without which transformers cannot read a quantized checkpoint.
_PACKAGE_BY_METHOD = {"awq": "gptqmodel", "gptq": "gptqmodel", "compressed-tensors": "compressed_tensors"}
_PACKAGE_BY_METHOD |= {method: method for method in ("bitsandbytes", "hqq", "torchao", "aqlm")}


def fit_to_checkpoint(options: Options, config: dict[str, Any], may_install: bool = False) -> Options:
    """Note if only the kernels can read its weights. Raises LoadError if they are not what `option.quantize` says.

    `may_install` is for a preview of a model whose `requirements.txt` is not installed yet.
    """
    method, stated = "gguf" if GGUF_KEY in config else method_of(config), (options.quantize or "").lower()
    if method not in QUANTIZED_BY.get(stated, [method]):
        found = (
            f"is quantized by {shorten(method)}" if method else "is not quantized. int4 and int8 quantize it at load"
        )
        raise LoadError(f"option.quantize={options.quantize!r} cannot be honoured: this model {found}")
    if not options.allows_kernels:
        options.forgo_kernels(f"option.runner is {options.runner}")
    if config.get("is_encoder_decoder"):
        return options.needing_kernels("An encoder-decoder model needs the CPU kernels for a rolling batch")
    if method == "gguf":
        return options.needing_kernels("A GGUF file needs the CPU kernels")
    if (package := _PACKAGE_BY_METHOD.get(method)) and not (may_install or importlib.util.find_spec(package)):
        return options.needing_kernels(f"Without the package {package}, a checkpoint of {method} needs the CPU kernels")
    return options


def count_gpus(options: Options) -> int:
    """Those that the model may run on."""
    if options.needs_kernels or not visible_gpus(os.environ):
        return 0
    _calm_torch_threads()
    import torch

    if not torch.cuda.is_available():
        logger.warning("There is a GPU, but torch %s cannot use it, so the CPU serves", torch.__version__)
        return 0
    return torch.cuda.device_count()


def device_for_others(options: Options) -> str:
    """For encoders, towers and pipelines. They go to a GPU only when asked: the CPU's results are the promised ones."""
    return "cuda" if options.runner == "device" and count_gpus(options) else "cpu"


class RunnerChoice(NamedTuple):
    """What to try, in order: several ranks, our kernels, transformers. A load can still find an obstacle to each."""

    ranks: int = 1
    kernels: bool = False
    why_no_kernels: str = ""  # if they were wanted
    why_one_rank: str = ""  # if more were wanted

    def describe(self, options: Options, gpus: list[str]) -> str:
        if self.kernels and self.ranks == 1:
            return "CPU kernels"
        place = f", on GPU {', '.join(gpus)}" if gpus else ", on the CPU" * (self.ranks > 1)
        split = f", as {self.ranks} ranks if it can be split" * (self.ranks > 1)
        way = _WAYS_TO_BATCH.get(options.runner, "packed if it can be")
        return f"transformers, {way}{place}{split or (self.why_no_kernels and f', since {self.why_no_kernels}')}"


def choose_runner(config: dict[str, Any], options: Options, ranks: int, gpus: int) -> RunnerChoice:
    """From a `config.json` alone, so that `rollserve check` can ask too. `ranks` is the number that is wanted."""
    choice = RunnerChoice()
    if options.allows_kernels and not gpus:
        obstacle = kernel_obstacle(lambda stored: describe(stored, options), config, options)
        choice = RunnerChoice(kernels=not obstacle, why_no_kernels=obstacle)
    if ranks > 1 and (obstacle := _rank_obstacle(ranks, options, gpus)):
        return choice._replace(why_one_rank=obstacle)
    return choice._replace(ranks=max(1, ranks))


def kernel_obstacle(read: Callable[[dict[str, Any]], object], config: dict[str, Any], options: Options) -> str:
    """Why the kernels cannot serve a model of the family that `read` is for, if so. LoadError if they must."""
    try:
        read(config)
    except Unsupported as reason:
        options.forgo_kernels(reason)
        return str(reason)
    return ""


def _rank_obstacle(ranks: int, options: Options, gpus: int) -> str:
    if options.needs_kernels or options.runner == "own_cache":
        return "option.quantize or option.runner, or the weights' format, asks for a runner that cannot be split"
    if not gpus and visible_gpus(os.environ):
        return "the degree is meant for the GPUs"
    most = gpus or options.threads or cpu_budget()
    return f"it has only {most} of the {'GPUs' if gpus else 'cores'}" if ranks > most else ""


def load_runner(
    checkpoint: Checkpoint, options: Options, own: DeviceOptions, gpus: int, thread_pool: ThreadPool, report: Report
) -> Runner:
    threads = thread_pool.active
    ranks, kernels, why_no_kernels, why_one_rank = choose_runner(checkpoint.config, options, own.ranks, gpus)
    if ranks > 1:
        try:
            _calm_torch_threads()
            from djl_python.engine.runners.torch_loading import load_on_ranks

            return load_on_ranks(checkpoint, options, own, gpus > 0, threads, report)
        except Unsupported as reason:
            why_one_rank = str(reason)
    if why_one_rank:
        logger.warning(ONE_RANK, own.degrees, why_one_rank)
    if kernels:
        try:
            kind = EncoderDecoderRunner if checkpoint.config.get("is_encoder_decoder") else KernelRunner
            return kind.load(checkpoint, options, thread_pool, report)
        except Unsupported as reason:
            options.forgo_kernels(why_no_kernels := str(reason))
    if why_no_kernels:
        logger.info("Using transformers, since %s", why_no_kernels)
    report("Loading the model with transformers")
    _calm_torch_threads()
    from djl_python.engine.runners.torch_loading import load_on_device, load_on_host

    if gpus or options.runner == "device":
        return load_on_device(checkpoint, options, own, gpus > 0, threads, report)
    return load_on_host(checkpoint, options, thread_pool, report)


def _calm_torch_threads() -> None:
    """torch's threads and ours take turns, so those of torch must not spin for long. It reads this on import."""
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
