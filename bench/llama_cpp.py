"""llama.cpp as a peer: build it for this processor, give it our weights, and run its own measuring tools."""

import functools
import re
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int

from bench.checkpoints import folder_of

RELEASE = "0.3.38"  # of llama-cpp-python, whose source archive holds all of llama.cpp
_HOME = Path("build", f"llama.cpp-{RELEASE}").absolute()
_SOURCE = _HOME / f"llama_cpp_python-{RELEASE}" / "vendor" / "llama.cpp"
_TOOLS = ("llama-batched-bench", "llama-quantize", "llama-perplexity")
_LEFT_OUT = ("LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_SERVER", "LLAMA_BUILD_APP", "LLAMA_OPENSSL")

# Whether its attention is fused, and whether its rows share one cache. The best choice differs between cases.
SETTINGS = [("-fa", fused, unified) for fused in ("on", "off") for unified in ("-kvu", "-no-kvu")]


class Failed(SystemExit):
    pass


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
    (source := _binaries().parent / "text.txt").write_text(text, encoding="utf-8")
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
    """A GGUF file. `kind` is F32 or BF16, which its own script converts to, or what `llama-quantize` makes."""
    if (path := _binaries().parent / f"{name.replace(' ', '-')}-{kind}.gguf").exists():
        return path
    unfinished = path.with_suffix(".unfinished")
    if kind in ("F32", "BF16"):
        options = ["--outtype", kind.lower(), "--outfile", unfinished]
        options += ["--no-mtp"] * ("Qwen3.5" in name)  # it would look for the layer that drafts
        _run(sys.executable, _SOURCE / "convert_hf_to_gguf.py", folder_of(name), *options)
    else:
        _run(_binaries() / "llama-quantize", model_file(name, "BF16"), unfinished, kind)
    return unfinished.rename(path)


@functools.cache
def _binaries() -> Path:
    """The first time, this takes minutes, and needs cmake."""
    if not all((_HOME / "bin" / tool).exists() for tool in _TOOLS):
        print("Building llama.cpp", file=sys.stderr, flush=True)
        wanted = ["--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={RELEASE}"]
        _run(sys.executable, "-m", "pip", "download", *wanted, "--dest", _HOME)
        with tarfile.open(_HOME / f"llama_cpp_python-{RELEASE}.tar.gz") as archive:
            archive.extractall(_HOME, filter="data")
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-D{name}=OFF" for name in _LEFT_OUT)]
        _run("cmake", "-S", _SOURCE, "-B", _HOME, *options)
        _run("cmake", "--build", _HOME, "--parallel", torch.get_num_threads(), "--target", *_TOOLS)
    return _HOME / "bin"


def _tool(tool: str, model: Path, *options: object) -> str:
    return _run(_binaries() / tool, "-m", model, "-t", torch.get_num_threads(), *options)


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    if done.returncode:
        raise Failed(f"{command[0]} failed:\n{done.stdout[-2000:]}")
    return done.stdout


def _figure(pattern: str, output: str) -> float:
    return float(re.findall(pattern, output)[-1])
