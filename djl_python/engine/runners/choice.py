"""Choose the fastest runner that serves a model correctly. torch takes seconds to import, so that waits for a need."""

import logging
import os
from collections.abc import Callable

from djl_python.engine.checkpoint import Checkpoint
from djl_python.engine.kernels.team import Team
from djl_python.engine.runners.base import Runner, Unsupported
from djl_python.engine.runners.kernel_runner import KernelRunner
from protocol.gpus import visible_gpus
from protocol.settings import DeviceOptions, Options

logger = logging.getLogger(__name__)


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


def load_runner(
    checkpoint: Checkpoint,
    options: Options,
    for_device: DeviceOptions,
    gpus: int,
    team: Team,
    report: Callable[[str], None],
) -> Runner:
    if (ranks := for_device.tensor_parallel_degree) > 1:
        try:
            _check_ranks(ranks, options, gpus, team)
            _calm_torch_threads()
            from djl_python.engine.runners.torch_loading import load_on_ranks

            return load_on_ranks(checkpoint, options, for_device, gpus > 0, ranks, team.active, report)
        except Unsupported as reason:
            logger.warning("option.tensor_parallel_degree is %d, but one rank serves, since %s", ranks, reason)
    if options.allows_kernels and not gpus:
        try:
            return KernelRunner(checkpoint, team, options.max_rolling_batch_prefill_tokens, report, options.is_int8)
        except Unsupported as reason:
            options.forgo_kernels(reason)
            logger.info("Using transformers, since %s", reason)
    report("Loading the model with transformers")
    _calm_torch_threads()
    from djl_python.engine.runners.torch_loading import load_on_device, load_on_host

    if gpus or options.runner == "device":
        return load_on_device(checkpoint, options, for_device, gpus > 0, team.active, report)
    return load_on_host(checkpoint, options, team, report)


def _check_ranks(ranks: int, options: Options, gpus: int, team: Team) -> None:
    if options.needs_kernels or options.runner == "own_cache":
        raise Unsupported("option.quantize or option.runner asks for a runner that cannot be split")
    if not gpus and visible_gpus(os.environ):
        raise Unsupported("the degree is meant for the GPUs")
    if ranks > (gpus or team.size):
        raise Unsupported(f"it has only {gpus} of the GPUs" if gpus else f"it has only {team.size} of the cores")


def _calm_torch_threads() -> None:
    """torch's threads and ours take turns, so those of torch must not spin for long. It reads this on import."""
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
