"""Whole steps of GRPO on one module, by TRL's trainer and by a loop of ours, in turn."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import tokenizers
import torch
import transformers as hf
from jaxtyping import Int

import fdecode as fd
from bench.harness import Row, Timing
from bench.meters import with_peak_memory

_ENTROPY = 0.01  # the weight of the bonus


class Sizes(NamedTuple):
    prompts: int = 8
    length: int = 512
    samples: int = 8
    new: int = 64


class _Meter:
    """One contender's seconds, and the most bytes that it took, in each step."""

    def __init__(self, device: torch.device, held: float = 0) -> None:
        self.device, self.held, self.timing, self.peaks = device, held, Timing([], None), list[float]()

    def measure(self, step: Callable[[], object]) -> None:
        def timed() -> None:
            started = time.perf_counter()
            step()
            torch.zeros((), device=self.device).item()  # which waits for the device
            self.timing.seconds.append(time.perf_counter() - started)

        self.peaks.append(self.held + (with_peak_memory(timed, self.device)[1] or torch.nan))

    def __str__(self) -> str:
        return f"{self.timing.median:.1f} s, {max(self.peaks) / 1e9:.2f} GB"


def rows(
    module: Any, ids: Int[torch.Tensor, "prompts length"], sizes: Sizes, repeats: int, *, with_trl: bool = True
) -> Iterator[Row]:
    """Both sides take one prompt's samples in each backward pass, as TRL does by default, and share the optimizer."""
    optimizer = torch.optim.AdamW(
        module.parameters(), lr=1e-6, fused=module.device.type in ("cpu", "cuda"), foreach=False
    )
    for each in module.parameters():
        each.grad = torch.zeros_like(each)
    optimizer.step(), optimizer.zero_grad()  # so that its state is there before anything is measured
    model, held = with_peak_memory(lambda: fd.optimize(fd.wrap(module), live=True), module.device, is_held=True)
    _our_step(model, optimizer, ids[:1, :8], Sizes(1, 8, 2, 2))
    for checkpoints in (True, False):
        ours, theirs = _Meter(module.device, held or 0), _Meter(module.device)
        trainer = _trainer(module, optimizer, ids, sizes, checkpoints) if with_trl else None
        (module.gradient_checkpointing_enable if checkpoints else module.gradient_checkpointing_disable)()
        for _ in range(repeats):
            if trainer is not None:
                theirs.measure(trainer.train)
                assert trainer.state.log_history[0]["completions/min_length"] == sizes.new
            module.train()
            ours.measure(partial(_our_step, model, optimizer, ids, sizes))
        row = {"case": f"A GRPO step, {'with' if checkpoints else 'without'} gradient checkpointing", "ours": str(ours)}
        if trainer is None:
            yield row | {"beside": "nothing, since TRL cannot run here"}
        else:
            time_share, memory_share = theirs.timing.speedup_over(ours.timing), max(ours.peaks) / max(theirs.peaks)
            yield row | {
                "beside": f"TRL's trainer, {theirs}",
                "time": f"{time_share:.2f}×",
                "memory": f"{memory_share:.2f}×",
            }


def _reward(ids: list[int]) -> float:
    return sum(token % 2 for token in ids) / len(ids)


def _terms(tokens: fd.TokenSlice) -> tuple[torch.Tensor, torch.Tensor]:
    return tokens.logits.log_softmax(-1).gather(1, tokens.ids[:, None])[:, 0], fd.entropy(tokens.logits)


def _our_step(model: fd.Model, optimizer: Any, ids: Int[torch.Tensor, "prompts length"], sizes: Sizes) -> None:
    state = fd.init(model, ids, torch.ones_like(ids), max_new_tokens=sizes.new, eos_token_id=[], record="logprobs")
    state = fd.select_rows(state, torch.arange(sizes.prompts).repeat_interleave(sizes.samples))
    state = fd.without_cache(fd.run(partial(fd.sample_step, model), state))
    for rows in torch.arange(state.batch_size).split(sizes.samples):
        group = fd.select_rows(state, rows)
        reward = torch.tensor([*map(_reward, fd.completions(group))], device=state.device)[:, None]
        advantage = (reward - reward.mean()) / (reward.std() + 1e-4)
        logprobs, entropy = fd.map_tokens(_terms, group, model)
        ratio = (logprobs - group.record.raw_logprobs).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) + _ENTROPY * entropy
        (-gain[group.generated_mask].mean() / sizes.prompts).backward()
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0, foreach=bool(optimizer.defaults["fused"]))
    optimizer.step(), optimizer.zero_grad()


def _trainer(
    module: Any, optimizer: Any, ids: Int[torch.Tensor, "prompts length"], sizes: Sizes, checkpoints: bool
) -> Any:
    """Its `train` takes one step. Its tokenizer spells each id as a number, so that it gets the very same prompts."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    words = tokenizers.models.WordLevel({f"<{token}>": token for token in range(module.config.vocab_size)}, "<0>")
    (spelling := tokenizers.Tokenizer(words)).pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=spelling, eos_token="<2>", pad_token="<2>")
    prompts = [" ".join(f"<{token}>" for token in row) for row in ids.tolist()]
    assert tokenizer(prompts).input_ids == ids.tolist()
    settings = GRPOConfig(
        tempfile.gettempdir(),
        **{"num_generations": sizes.samples, "per_device_train_batch_size": sizes.samples, "max_steps": 1},
        **{"max_completion_length": sizes.new, "generation_kwargs": {"min_new_tokens": sizes.new}},
        **{"save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "report_to": "none"},
        gradient_accumulation_steps=sizes.prompts,
        gradient_checkpointing=checkpoints,
        entropy_coef=_ENTROPY,
        lr_scheduler_type="constant",
        use_cpu=module.device.type == "cpu",
        bf16=False,
    )

    def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
        return [*map(_reward, completion_ids)]

    data = Dataset.from_dict({"prompt": prompts})
    trainer = GRPOTrainer(module, reward, settings, data, processing_class=tokenizer, optimizers=(optimizer, None))
    trainer.remove_callback(hf.PrinterCallback)
    return trainer
