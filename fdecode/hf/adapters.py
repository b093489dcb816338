"""PEFT's adapters, where they differ from row to row or from token to token."""

import hashlib
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from jaxtyping import Int
from torch import Tensor, nn

from fdecode.core.base.errors import check_names
from fdecode.core.model.params import with_params
from fdecode.core.public import DecodeError

T = TypeVar("T")

_BASE = "__base__"  # PEFT's name for no adapter


@dataclass(frozen=True, eq=False)
class PeftAdapters:
    """A state holds a number for each row's adapter, which follows its row as any tensor does, in files too."""

    module: Any

    def numbers(self, names: object) -> Int[Tensor, "_"]:
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise DecodeError(f"`adapter_names` must be a list with a name for each row, got {names!r:.60}.")
        check_names(names, [*self.module.peft_config, _BASE], "one of this model's `adapter_names`")
        return torch.tensor(list(map(_number, names)))

    def names(self, numbers: Int[Tensor, "batch"]) -> list[str]:
        known = {_number(name): name for name in (*self.module.peft_config, _BASE)}
        if not known.keys() >= set(wanted := numbers.tolist()):
            raise DecodeError("A row of this `state` has one of the `adapter_names` that `model` lacks.")
        return [known[number] for number in wanted]

    def invocations(self, numbers: Int[Tensor, "_"] | None, rows: int) -> Sequence[Sequence[int]]:
        names = [self.module.active_adapter] * rows if numbers is None else self.names(numbers)
        return [getattr(self.module.peft_config.get(name), "alora_invocation_tokens", None) or () for name in names]

    def call(self, run: Callable[[Any], T], numbers: Int[Tensor, "_"] | None, offsets: object = None) -> T:
        """`run` on a copy, since PEFT adds hooks for such a call, which other threads would see and an error leaves."""
        copy: Any = with_params(self.module, {})
        try:
            with copy._enable_peft_forward_hooks(**self.chosen(numbers), alora_offsets=offsets):
                return run(copy.get_base_model())
        except (ValueError, TypeError) as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if not frame.f_globals["__name__"].startswith("peft."):
                raise
            raise DecodeError(f"PEFT cannot give these adapters to rows by `adapter_names`: {error}") from error

    def chosen(self, numbers: Int[Tensor, "_"] | None) -> dict[str, list[str]]:
        """The argument for PEFT."""
        if numbers is None:
            return {}
        if self.module.base_model.training or any(vars(each).get("merged_adapters") for each in self.module.modules()):
            raise DecodeError("PEFT takes `adapter_names` only with no adapter merged, and after `.eval()`.")
        return {"adapter_names": self.names(numbers)}


def adapters_of(module: nn.Module) -> PeftAdapters | None:
    """None unless it is a PEFT model with LoRA layers, which a snapshot no longer has once they are merged."""
    is_peft = hasattr(type(module), "_enable_peft_forward_hooks") and hasattr(type(module), "get_base_model")
    return (
        PeftAdapters(module)
        if is_peft and any(hasattr(type(layer), "_mixed_batch_forward") for layer in module.modules())
        else None
    )


def virtual_tokens(module: nn.Module) -> int:
    """How many tokens prompt learning puts before every row."""
    adapter = getattr(module, "active_peft_config", None)
    return adapter.num_virtual_tokens if adapter is not None and adapter.is_prompt_learning else 0


def require_adapters(adapters: PeftAdapters | None) -> PeftAdapters:
    if adapters is None:
        raise DecodeError(
            "This `state` has `adapter_names`, but `model` has no LoRA layers to choose from. A snapshot has them "
            "merged, so use `fd.wrap(module)`."
        )
    return adapters


def _number(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7], "big")
