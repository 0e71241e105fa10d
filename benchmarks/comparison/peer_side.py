"""Runs in the peers' own environment: `convert CHECKPOINT FOLDER`, or `measure FOLDER BITS WORKLOAD`."""

import itertools
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import llama_cpp
import psutil
import tokenizers
from workloads import WARM_UP, WORKLOADS


def convert(checkpoint, folder):
    checkpoint, folder = Path(checkpoint), Path(folder)
    for bits, weights in ((16, "fp16"), (8, "int8")):
        export = Path(sys.executable).with_name("optimum-cli"), "export", "openvino", "--model", checkpoint
        task = "--task", "text-generation-with-past", "--weight-format", weights
        subprocess.run([*export, *task, folder / f"openvino-{bits}"], check=True)
    write_gguf(checkpoint, folder / "llama-16.gguf")
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0
    if llama_cpp.llama_model_quantize(bytes(folder / "llama-16.gguf"), bytes(folder / "llama-8.gguf"), settings):
        sys.exit("llama.cpp could not quantize the model")
    shutil.copy(checkpoint / "tokenizer.json", folder)  # last, so it marks the folder as whole


def write_gguf(checkpoint, path):
    """For a Llama model with plain RoPE. The file gets no vocabulary, since llama.cpp is given token ids."""
    import gguf
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    for key, number in {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
    }.items():
        writer.add_uint32(f"llama.{key}", number)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base((getattr(config, "rope_parameters", None) or vars(config))["rope_theta"])
    writer.add_tokenizer_model("none")
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().float().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp pairs neighbours for RoPE, not halves
            weight = (
                weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size).swapaxes(1, 2).reshape(weight.shape)
            )
        writer.add_tensor(names.get_name(name, (".weight",)), weight.astype("f2" if weight.ndim == 2 else "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class OpenVino:
    name = "OpenVINO"

    def __init__(self, folder, bits):
        import openvino_genai

        self._settings = openvino_genai.GenerationConfig
        batching = openvino_genai.SchedulerConfig()
        batching.enable_prefix_caching, batching.max_num_batched_tokens, batching.cache_size = True, 512, 2
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(folder / f"openvino-{bits}", batching, "CPU")

    def answer(self, prompts, length):
        settings = self._settings(max_new_tokens=length, ignore_eos=True, apply_chat_template=False)
        self._pipeline.generate(prompts, [settings] * len(prompts))


class LlamaCpp:
    """Its Python package runs one sequence at a time."""

    name = "llama.cpp"

    def __init__(self, folder, bits):
        self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._model = llama_cpp.Llama(
            str(folder / f"llama-{bits}.gguf"), n_threads=psutil.cpu_count(logical=False), verbose=False
        )

    def answer(self, prompts, length):
        tokens = self._model.generate(self._tokenizer.encode(prompts[0]).ids, temp=0)
        assert len(list(itertools.islice(tokens, length))) == length


def rate(peer, workload):
    prompts, start = workload.prompts(), time.perf_counter()
    for first in range(0, len(prompts), workload.clients):
        peer.answer(prompts[first : first + workload.clients], workload.new_tokens)
    return workload.tokens / (time.perf_counter() - start)


def measure(folder, bits, name):
    workload, rates = WORKLOADS[name], {}
    for kind in [OpenVino] + [LlamaCpp] * (workload.clients == 1):
        peer = kind(Path(folder), bits)
        rate(peer, WARM_UP)
        rates[kind.name] = rate(peer, workload)
        del peer
    print(json.dumps(rates))


if __name__ == "__main__":
    {"convert": convert, "measure": measure}[sys.argv[1]](*sys.argv[2:])
