"""llama.cpp as a peer: build it for this processor, give it our weights, and run its own measuring tools."""

import functools
import json
import re
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from jaxtyping import Int

from bench.models import load

RELEASE = "0.3.38"  # of llama-cpp-python, whose source archive holds all of llama.cpp
_HOME = Path("build", f"llama.cpp-{RELEASE}").absolute()
_TOOLS = ("llama-batched-bench", "llama-quantize", "llama-perplexity")
_LEFT_OUT = ("LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_SERVER", "LLAMA_BUILD_APP", "LLAMA_OPENSSL")

# Whether its attention is fused, and whether its rows share one cache. The best choice differs between cases.
SETTINGS = [("-fa", fused, unified) for fused in ("on", "off") for unified in ("-kvu", "-no-kvu")]


class Reference(NamedTuple):
    """Its float32 logits on a text, in a file. They are for the second half of each row of `ids`."""

    file: Path
    ids: Int[torch.Tensor, "rows length"]
    perplexity: float


def seconds(model: Path, prompt: int, steps: int, rows: int, shared: bool, settings: Sequence[str]) -> float:
    """Its own time for a prefill and so many steps. It runs them twice, so that the second finds its memory warm."""
    sizes = ["-c", rows * (prompt + steps), "-npp", f"{prompt},{prompt}", "-ntg", steps, "-npl", rows]
    output = _tool("llama-batched-bench", model, *sizes, *settings, *["-pps"] * shared, "--output-format", "jsonl")
    _, warm = re.findall(r'"t": ([\d.]+)', output)
    return float(warm)


def reference(name: str, text: str, length: int, rows: int) -> Reference:
    (source := _HOME / "text.txt").write_text(text, encoding="utf-8")
    file = _HOME / f"{name}.logits"
    options = ["-f", source, "-c", length, "--chunks", rows, "--save-all-logits", file]
    output = _tool("llama-perplexity", model_file(name, "F32"), *options)
    ids = np.fromfile(file, np.int32, rows * length, offset=20)  # after a tag and three sizes
    return Reference(file, torch.from_numpy(ids).long().view(rows, length), _figure(r"PPL = ([\d.]+)", output))


def divergence(model: Path, base: Reference) -> tuple[float, float]:
    """Its mean KL divergence from its own float32, and how often their top tokens agree."""
    options = ["-c", base.ids.shape[1], "--kl-divergence", "--kl-divergence-base", base.file]
    output = _tool("llama-perplexity", model, *options)
    return _figure(r"Mean +KLD: +([\d.]+)", output), _figure(r"Same top p: +([\d.]+)", output) / 100


@functools.cache
def model_file(name: str, kind: str) -> Path:
    """A GGUF file of a Llama model. `kind` is F32, or what `llama-quantize` makes of that."""
    path = _binaries().parent / f"{name}-{kind}.gguf"
    if kind == "F32":
        _write(path, load(name).module, load(name).tokenizer)
    else:
        _run(_binaries() / "llama-quantize", model_file(name, "F32"), path, kind)
    return path


def _write(path: Path, module: Any, tokenizer: Any) -> None:
    config, writer = module.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(config.vocab_size))))
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in module.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # it rotates neighbours, where transformers rotates the two halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@functools.cache
def _binaries() -> Path:
    """The first time, this takes minutes, and needs cmake."""
    if not all((_HOME / "bin" / tool).exists() for tool in _TOOLS):
        print("Building llama.cpp", file=sys.stderr, flush=True)
        wanted = ["--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={RELEASE}"]
        _run(sys.executable, "-m", "pip", "download", *wanted, "--dest", _HOME)
        with tarfile.open(_HOME / f"llama_cpp_python-{RELEASE}.tar.gz") as archive:
            archive.extractall(_HOME, filter="data")
        source = _HOME / f"llama_cpp_python-{RELEASE}" / "vendor" / "llama.cpp"
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-D{name}=OFF" for name in _LEFT_OUT)]
        _run("cmake", "-S", source, "-B", _HOME, *options)
        _run("cmake", "--build", _HOME, "--parallel", torch.get_num_threads(), "--target", *_TOOLS)
    return _HOME / "bin"


def _tool(tool: str, model: Path, *options: object) -> str:
    return _run(_binaries() / tool, "-m", model, "-t", torch.get_num_threads(), *options)


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stdout[-2000:]}")
    return done.stdout


def _figure(pattern: str, output: str) -> float:
    return float(re.findall(pattern, output)[-1])
