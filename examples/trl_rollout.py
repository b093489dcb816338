"""A `rollout_func` for TRL's `GRPOTrainer`, which samples from the model that it trains, made fast."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from datasets import Dataset
from torch import nn
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer

import fdecode as fd

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def in_eval_mode(module: nn.Module) -> Iterator[None]:
    was_training = module.training
    module.eval()
    try:
        yield
    finally:
        module.train(was_training)


class Rollouts:
    model: fd.Model | None = None

    def __call__(self, prompts: list[str] | list[list[dict]], trainer: GRPOTrainer) -> dict[str, list]:
        """TRL gives each prompt once for every sample. Equal prompts run once."""
        args, tokenizer = trainer.args, trainer.processing_class
        module = trainer.accelerator.unwrap_model(trainer.model)
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(trainer.accelerator.mixed_precision)
        dtype = None if trainer.is_fsdp_enabled or getattr(module, "is_quantized", False) else dtype
        self.model = self.model or fd.optimize(fd.wrap(module), live=True, dtype=dtype)
        chat = None if isinstance(prompts[0], str) else fd.Chat(tokenizer, **args.chat_template_kwargs or {})
        inputs = chat.inputs(prompts) if chat else tokenizer(prompts)
        # These are the settings that the trainer would give `generate`, its eos ids and `generation_kwargs` included.
        # With no `seed`, the keys come from torch's generator, which the trainer seeds for each process.
        options = {"tokenizer": tokenizer, **trainer.generation_kwargs, "return_dict_in_generate": True}
        with in_eval_mode(module):
            state = fd.generate(self.model, **inputs, **options, record="logprobs").state
        # A loop with tools would `chat.insert` their replies here. `env_mask` keeps those out of the loss.
        rows = zip(state.record.processed_logprobs, state.generated_mask.long(), state.new_mask, strict=True)
        logprobs, masks = zip(*((each[real].tolist(), mask[real].tolist()) for each, mask, real in rows), strict=True)
        is_prompt = state.mask & (state.mask.cumsum(1) <= (state.length - state.new_length)[:, None])
        return {
            "prompt_ids": [ids[real].tolist() for ids, real in zip(state.ids, is_prompt, strict=True)],
            "completion_ids": fd.completions(state),
            "logprobs": list(logprobs),
            "env_mask": list(masks),
        }


def digits(completions: list[str], **_: object) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(1, len(text)) for text in completions]


def main(model: str = MODEL, steps: int = 4) -> GRPOTrainer:
    dataset = Dataset.from_dict({"prompt": ["My favourite thing is", "The answer is"] * steps})
    sizes = {"num_generations": 8, "per_device_train_batch_size": 16, "max_completion_length": 8, "max_steps": steps}
    quiet = {"save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "report_to": "none"}
    with tempfile.TemporaryDirectory() as folder:
        args = GRPOConfig(
            folder, learning_rate=1e-4, use_cpu=not torch.cuda.is_available(), bf16=False, **sizes, **quiet
        )
        trainer = GRPOTrainer(model, digits, args, dataset, rollout_func=Rollouts())
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    for log in trainer.state.log_history[:steps]:
        trainer.accelerator.print(f"step {log['step']}: reward {log['reward']:.2f}")
    return trainer


if __name__ == "__main__":
    main()
