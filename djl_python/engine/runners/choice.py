"""Choose the fastest runner that serves a model correctly."""

import logging
import os
from collections.abc import Callable

from djl_python.engine.checkpoint import Checkpoint
from djl_python.engine.kernels.team import Team
from djl_python.engine.runners.base import Runner, Unsupported
from djl_python.engine.runners.kernel_runner import KernelRunner
from protocol.errors import LoadError
from protocol.settings import Options

logger = logging.getLogger(__name__)


def load_runner(checkpoint: Checkpoint, options: Options, team: Team, report: Callable[[str], None]) -> Runner:
    if options.allows_kernels:
        try:
            return KernelRunner(checkpoint, team, options.max_rolling_batch_prefill_tokens, report, options.is_int8)
        except Unsupported as reason:
            options.forgo_kernels(reason)
            logger.info("Using transformers, since %s", reason)
    report("Loading the model with transformers")
    return _load_transformers_runner(checkpoint, options, team, report)


def _load_transformers_runner(
    checkpoint: Checkpoint, options: Options, team: Team, report: Callable[[str], None]
) -> Runner:
    # torch's threads and ours take turns, so those of torch must not spin for long. It reads this on import.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # Imported here because torch takes seconds to load.
    from djl_python.engine.runners.own_cache_runner import OwnCacheRunner
    from djl_python.engine.runners.packed_runner import PackedRunner
    from djl_python.engine.runners.torch_model import TorchModel
    from djl_python.engine.runners.trial import Trial

    model = TorchModel(checkpoint, team, options)
    report("Checking how the model can be batched (the first start compiles kernels for this CPU)")
    trial = Trial(model)
    if options.runner != "own_cache":
        try:
            trial.check(packed := PackedRunner(model, team))
            logger.info("Steps are packed, since a packed batch gives the logits of a plain pass")
            return packed
        except Unsupported as reason:
            if options.runner == "packed":
                raise LoadError(f"option.runner is packed, but the model cannot be packed: {reason}") from None
            logger.info("The model keeps its own cache, since %s", reason)
    runner = OwnCacheRunner(model)
    try:
        trial.check(runner)
    except Unsupported as reason:
        runner.batches_decodes = False
        logger.info("Its sequences decode one at a time, since %s", reason)
    return runner
