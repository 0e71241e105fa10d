"""A name for what a runner computes, under which its blocks can be stored."""

import hashlib
import importlib.metadata
import platform
from pathlib import Path

import numpy as np

from djl_python.engine.kernels import amx
from djl_python.engine.kernels.host import FEATURES, UNIT
from djl_python.engine.runners.kernel_runner import KernelRunner
from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.progress import Report
from protocol.config.settings import Options
from protocol.system.file_digests import digest_of_folder


def identify(checkpoint: Checkpoint, runner: KernelRunner, options: Options, report: Report) -> bytes:
    """All that keys, values and states depend on, beside what a block's name covers."""
    weights = digest_of_folder(checkpoint.folder, lambda: report("Hashing the model for option.prefix_cache_dir"))
    code = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))).hexdigest()
    libraries = [importlib.metadata.version(name) for name in ("numba", "numpy")], platform.libc_ver()
    cpu = UNIT, sorted(FEATURES), options.bfloat16_products and amx.serves(np.int16)
    settings = options.rounded_bits, options.kv_type, options.bfloat16_products, options.max_model_len
    pools = [each and each.block_bytes for each in (runner.pages, runner.window_memory, runner.state_memory)]
    return hashlib.sha256(repr((weights, code, libraries, cpu, settings, pools)).encode()).digest()
