"""From `option.speculative_draft_model` to an executor that drafts with it."""

import logging

from djl_python.engine.drafting.drafts import STEP_TOKENS, DraftModel, MtpHead
from djl_python.engine.drafting.executor import DraftingExecutor
from djl_python.engine.errors import Unsupported
from djl_python.engine.kernels.thread_pool import ThreadPool
from djl_python.engine.runner import Runner
from djl_python.engine.runners.kernel_runner import KernelRunner
from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.progress import Report
from protocol.config.settings import Options

logger = logging.getLogger(__name__)

_FOR_A_DRAFT = Options(
    quantize="int8", max_rolling_batch_prefill_tokens=STEP_TOKENS, max_model_len=DraftModel.most_tokens
)


def load_drafting(
    runner: Runner, small: Checkpoint | None, options: Options, thread_pool: ThreadPool, report: Report
) -> DraftingExecutor | None:
    """A draft changes no answer, so the model is served without one that the kernels cannot run."""
    if not ((small or options.drafts_by_mtp) and options.max_speculative_tokens):
        return None
    try:
        if not isinstance(runner, KernelRunner):
            raise Unsupported("the model is not on the CPU kernels")
        if runner.source_tokens:
            raise Unsupported("the model has an encoder")
        if small:
            draft = DraftModel(
                KernelRunner.load(small, _FOR_A_DRAFT, thread_pool, report), runner.vocab_size, thread_pool
            )
        elif head := runner.packed.mtp_head:
            own = KernelRunner(runner.packed.pack_mtp_head(head, options), _FOR_A_DRAFT, thread_pool)
            draft = MtpHead(own, runner, thread_pool)
        else:
            raise Unsupported("the kernels know no MTP head in this family")
    except Unsupported as reason:
        logger.warning("option.speculative_draft_model has no effect, since %s", reason)
        return None
    logger.info("Draft tokens come from %s", options.speculative_draft_model if small else "the model's MTP head")
    return DraftingExecutor(runner, draft, thread_pool)
