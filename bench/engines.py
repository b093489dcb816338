"""One request, as each engine takes it. All have the same float32 weights and the same number of threads."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import ctranslate2
import torch
from ctranslate2.converters import TransformersConverter

import fdecode as fd
from bench.cases import TOP_K, Case, Ids, through_generate
from bench.models import NAMES, load

Engine = Callable[[Case, Ids, int], list[list[int]]]
"""Gives exactly so many new tokens for each result."""


def engines_for(name: str) -> dict[str, Engine]:
    return torch_engines(name) | {"CTranslate2": _ctranslate2(name)}


def torch_engines(name: str) -> dict[str, Engine]:
    module, optimized = load(name).module, load(name).optimized
    engines = {
        "generate": module.generate,
        "wrapped": functools.partial(fd.generate, fd.wrap(module)),
        "no compiler": functools.partial(fd.generate, fd.optimize(fd.wrap(module), compile=False)),
        "optimized": functools.partial(fd.generate, optimized),
    }
    return {label: functools.partial(through_generate, generate) for label, generate in engines.items()}


def _ctranslate2(name: str) -> Engine:
    loaded = load(name)
    translates = loaded.module.config.is_encoder_decoder
    with tempfile.TemporaryDirectory() as folder:
        TransformersConverter(NAMES[name]).convert(folder, quantization="float32", force=True)
        kind = ctranslate2.Translator if translates else ctranslate2.Generator
        engine = kind(folder, compute_type="float32", intra_threads=torch.get_num_threads())

    def run(case: Case, ids: Ids, new: int) -> list[list[int]]:
        prompts = [loaded.tokenizer.convert_ids_to_tokens(row) for row in ids.tolist()]
        options: dict[str, Any] = {"beam_size": case.beams}
        if case.samples:
            options |= {"sampling_topk": TOP_K, "num_hypotheses": case.samples}
        if translates:
            results = engine.translate_batch(prompts, min_decoding_length=new, max_decoding_length=new, **options)
            return [loaded.tokenizer.convert_tokens_to_ids(row) for each in results for row in each.hypotheses]
        # Without the prompt in the result, it runs the prompt in one call.
        results = engine.generate_batch(
            prompts, min_length=new, max_length=new, include_prompt_in_result=False, **options
        )
        return [row for each in results for row in each.sequences_ids]

    return run
