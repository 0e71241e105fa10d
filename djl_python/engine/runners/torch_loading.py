"""Load a model of transformers on the host, on a device or on several ranks, and find out how it can be batched."""

import functools
import gc
import logging
from collections.abc import Callable

import torch

from djl_python.engine.checkpoint import Checkpoint
from djl_python.engine.device.followers import Followers
from djl_python.engine.device.placement import Placement
from djl_python.engine.device.rank import Rank
from djl_python.engine.device.runner import DeviceRunner
from djl_python.engine.device.sharding import read_plan
from djl_python.engine.kernels.team import Team
from djl_python.engine.runners.base import Runner, Unsupported
from djl_python.engine.runners.kernel_linear import KernelLinears
from djl_python.engine.runners.own_cache_runner import OwnCacheRunner
from djl_python.engine.runners.packed_runner import PackedRunner
from djl_python.engine.runners.torch_checkpoint import check_finite, load_module, text_parameters
from djl_python.engine.runners.torch_model import TorchModel
from djl_python.engine.runners.trial import Trial
from protocol.errors import LoadError
from protocol.settings import DeviceOptions, Options

logger = logging.getLogger(__name__)

Report = Callable[[str], None]

_CHECKING = "Checking how the model can be batched (the first start compiles kernels)"


def load_on_host(checkpoint: Checkpoint, options: Options, team: Team, report: Report) -> Runner:
    torch.set_num_threads(team.active)
    module = load_module(checkpoint, options, torch.float32)
    check_finite(text_parameters(module))
    model = TorchModel(module, options, functools.partial(KernelLinears, team))
    report(_CHECKING)
    trial = Trial(model)

    def pack() -> Runner:
        trial.check(packed := PackedRunner(model, team))
        return packed

    return _pack_if_possible(pack, OwnCacheRunner(model), trial, options)


def load_on_device(
    checkpoint: Checkpoint, options: Options, own: DeviceOptions, on_gpu: bool, threads: int, report: Report
) -> Runner:
    torch.set_num_threads(threads)
    if on_gpu:  # an attempt with several ranks may have left its part there
        gc.collect()
        torch.cuda.empty_cache()
    placement = Placement(checkpoint, options, own, on_gpu)
    model = placement.settle(placement.read(), report=report)
    check_finite(text_parameters(model.module))  # on the device, which is faster, and in its precision
    report(_CHECKING)
    trial, fallback = Trial(model), OwnCacheRunner(model, placement.room)
    return _pack_if_possible(lambda: DeviceRunner(Rank(placement, model, trial, 1)), fallback, trial, options)


def load_on_ranks(
    checkpoint: Checkpoint, options: Options, own: DeviceOptions, on_gpu: bool, ranks: int, threads: int, report: Report
) -> Runner:
    """Raises Unsupported if the model cannot be split in this way."""
    report("Loading the model with transformers")
    torch.set_num_threads(max(1, threads // ranks))
    placement = Placement(checkpoint, options, own, on_gpu)
    read_plan(module := placement.read(), ranks)
    check_finite(text_parameters(module))  # while it is whole
    if not on_gpu:
        logger.warning("Ranks on the CPU share its cores, so option.tensor_parallel_degree=1 would be faster")
    report(f"Starting {ranks} ranks")
    followers = Followers(placement, ranks)
    try:
        model = placement.settle(module, ranks, report)
        report(_CHECKING)
        return DeviceRunner(Rank(placement, model, Trial(model), ranks), followers)
    except BaseException:
        followers.close()
        raise


def _pack_if_possible(pack: Callable[[], Runner], fallback: OwnCacheRunner, trial: Trial, options: Options) -> Runner:
    if options.runner != "own_cache":
        try:
            packed = pack()
            logger.info("Steps are packed, since a packed batch gives the logits of a plain pass")
            return packed
        except Unsupported as reason:
            if options.runner in ("packed", "device"):
                raise LoadError(
                    f"option.runner is {options.runner}, but the model cannot be packed: {reason}"
                ) from None
            logger.info("The model keeps its own cache, since %s", reason)
    try:
        trial.check(fallback)
    except Unsupported as reason:
        fallback.batches_decodes = False
        logger.info("Its sequences decode one at a time, since %s", reason)
    return fallback
