"""Runs in the peers' own environment. The first argument names one of the functions that end this file."""

import ctypes
import json
import sys
import time
from pathlib import Path

import llama_cpp
import numpy as np
import psutil
import tokenizers
from workloads import WARM_UP, WORKLOADS

STEP_TOKENS = 512


class OpenVino:
    def __init__(self, folder):
        import openvino_genai

        self._settings = openvino_genai.GenerationConfig
        batching = openvino_genai.SchedulerConfig()
        batching.enable_prefix_caching, batching.max_num_batched_tokens, batching.cache_size = True, STEP_TOKENS, 2
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(folder, batching, "CPU")

    def answer(self, prompts, workload):
        settings = self._settings(max_new_tokens=workload.new_tokens, ignore_eos=True, apply_chat_template=False)
        self._pipeline.generate(prompts, [settings] * len(prompts))


class LlamaCpp:
    """Through its C API, since its Python class runs one sequence at a time. A shared start is computed once."""

    def __init__(self, path, workload, flash_attention):
        self._tokenizer = tokenizers.Tokenizer.from_file(str(path.with_name("tokenizer.json")))
        self._model = llama_cpp.Llama(str(path), n_ctx=256, verbose=False)
        settings = llama_cpp.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = psutil.cpu_count(logical=False)
        settings.n_batch = settings.n_ubatch = STEP_TOKENS
        settings.n_seq_max, settings.kv_unified = workload.clients + 1, workload.shared_words > 0
        settings.n_ctx = settings.n_seq_max * (
            workload.shared_words + workload.own_words * 5 // 4 + workload.new_tokens + 64
        )
        settings.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(self._model.model, settings)
        self._batch, self._keeper, self._kept = llama_cpp.llama_batch_init(STEP_TOKENS, 0, 1), workload.clients, []

    def answer(self, prompts, workload):
        prompts, memory = (
            [self._tokenizer.encode(each).ids for each in prompts],
            llama_cpp.llama_get_memory(self._context),
        )
        if (shared := prompts[0][: workload.shared_words]) != self._kept:
            self._kept = shared
            self._decode([(self._keeper, position, token, False) for position, token in enumerate(shared)])
        rows = []
        for sequence, ids in enumerate(prompts):
            llama_cpp.llama_memory_seq_rm(memory, sequence, -1, -1)
            if shared:
                llama_cpp.llama_memory_seq_cp(memory, self._keeper, sequence, -1, -1)
            rows += [(sequence, at, ids[at], at == len(ids) - 1) for at in range(len(shared), len(ids))]
        for step in range(workload.new_tokens):
            rows = [(each, len(prompts[each]) + step, token, True) for each, token in enumerate(self._decode(rows))]

    def _decode(self, rows):
        """A row is a sequence, a position, a token and whether to sample. Returns the best token after each such."""
        batch, best = self._batch, []
        for start in range(0, len(rows), STEP_TOKENS):
            batch.n_tokens = len(step := rows[start : start + STEP_TOKENS])
            for index, row in enumerate(step):
                batch.seq_id[index][0], batch.pos[index], batch.token[index], batch.logits[index] = row
                batch.n_seq_id[index] = 1
            assert llama_cpp.llama_decode(self._context, batch) == 0
            logits = (llama_cpp.llama_get_logits_ith(self._context, index) for index, row in enumerate(step) if row[3])
            best += [int(np.ctypeslib.as_array(each, [self._model.n_vocab()]).argmax()) for each in logits]
        return best


def rate(peer, workload):
    prompts, start = workload.prompts(), time.perf_counter()
    for first in range(0, len(prompts), workload.clients):
        peer.answer(prompts[first : first + workload.clients], workload)
    return workload.tokens / (time.perf_counter() - start)


def measure(path, name, attention="flash"):
    path, workload = Path(path), WORKLOADS[name]
    peer = OpenVino(path) if path.is_dir() else LlamaCpp(path, workload, attention == "flash")
    rate(peer, WARM_UP)
    return rate(peer, workload)


def quantize(source, kind, target):
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert llama_cpp.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(settings)) == 0


def score(path, ids):
    """The logprob of each token after the first, with keys and values in float32."""
    model, ids = llama_cpp.Llama(path, n_ctx=1024, logits_all=True, type_k=0, type_v=0), json.loads(ids)
    model.eval(ids)
    return model.logits_to_logprobs(model.scores[: len(ids) - 1])[np.arange(len(ids) - 1), ids[1:]].tolist()


if __name__ == "__main__":
    print(json.dumps({"measure": measure, "quantize": quantize, "score": score}[sys.argv[1]](*sys.argv[2:])))
