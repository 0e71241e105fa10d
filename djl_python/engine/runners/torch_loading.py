"""Load a model of transformers on the host, on a device or on several ranks, and find out how it can be batched."""

import functools
import gc
import logging
from collections.abc import Callable

import torch

from djl_python.engine.errors import Unsupported
from djl_python.engine.kernels.thread_pool import ThreadPool
from djl_python.engine.runner import Runner
from djl_python.engine.runners.device.followers import Followers
from djl_python.engine.runners.device.placement import Placement
from djl_python.engine.runners.device.rank import Rank
from djl_python.engine.runners.device.runner import DeviceRunner
from djl_python.engine.runners.device.sharding import read_plan
from djl_python.engine.runners.device.stages import survey_for_stages
from djl_python.engine.runners.transformers.batching_check import BatchingCheck
from djl_python.engine.runners.transformers.checkpoint import check_finite, load_module, text_parameters
from djl_python.engine.runners.transformers.kernel_linear import KernelLinears
from djl_python.engine.runners.transformers.model import TorchModel
from djl_python.engine.runners.transformers.own_cache_runner import OwnCacheRunner
from djl_python.engine.runners.transformers.packed_runner import PackedRunner
from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.progress import Report
from protocol.config.settings import DeviceOptions, Options
from protocol.errors import LoadError

logger = logging.getLogger(__name__)


_CHECKING = "Checking how the model can be batched (the first start compiles kernels)"


def load_on_host(checkpoint: Checkpoint, options: Options, thread_pool: ThreadPool, report: Report) -> Runner:
    torch.set_num_threads(thread_pool.active)
    module = load_module(checkpoint, options, torch.float32)
    check_finite(text_parameters(module))
    model = TorchModel(module, options, functools.partial(KernelLinears, thread_pool))
    report(_CHECKING)
    checker = BatchingCheck(model)

    def pack() -> Runner:
        checker.check(packed := PackedRunner(model, thread_pool))
        return packed

    return _pack_if_possible(pack, OwnCacheRunner(model), checker, options)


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
    checker, fallback = BatchingCheck(model), OwnCacheRunner(model, placement.room)
    return _pack_if_possible(lambda: DeviceRunner(Rank(placement, model, checker, 1)), fallback, checker, options)


def load_on_ranks(
    checkpoint: Checkpoint, options: Options, own: DeviceOptions, on_gpu: bool, threads: int, report: Report
) -> Runner:
    """Raises Unsupported if the model cannot be split in this way."""
    report("Loading the model with transformers")
    ranks, stages = own.ranks, own.pipeline_parallel_degree
    torch.set_num_threads(max(1, threads // ranks))
    placement = Placement(checkpoint, options, own, on_gpu)
    module = placement.read()
    if own.parts > 1:
        read_plan(module, own.parts)
    adaptable = survey_for_stages(module, stages) if stages > 1 else {}
    check_finite(text_parameters(module))  # while it is whole
    if not on_gpu:
        logger.warning("Ranks on the CPU share its cores, so one rank would be faster")
    report(f"Starting {ranks} ranks")
    followers = Followers(placement, ranks)
    try:
        model = placement.settle(module, ranks, report)
        model.adaptable = adaptable or model.adaptable
        report(_CHECKING)
        return DeviceRunner(Rank(placement, model, BatchingCheck(model), ranks), followers)
    except BaseException:
        followers.close()
        raise


def _pack_if_possible(
    pack: Callable[[], Runner], fallback: OwnCacheRunner, checker: BatchingCheck, options: Options
) -> Runner:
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
        checker.check(fallback)
    except Unsupported as reason:
        fallback.batches_decodes = False
        logger.info("Its sequences decode one at a time, since %s", reason)
    return fallback
