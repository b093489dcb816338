"""Make a `Model` fast: as a snapshot for inference, or live, so that it follows the weights that are trained."""

import dataclasses
import warnings
from functools import partial
from typing import cast

import torch

from fdecode.api.casts import checked_dtype
from fdecode.api.live import Live, follow
from fdecode.api.snapshots import Method, build_snapshot, kernels_for, plainly, with_graphs
from fdecode.api.wrap import pretrained_in
from fdecode.core.base.errors import check_flag
from fdecode.core.model.combine import map_members
from fdecode.core.model.model import amend
from fdecode.core.public import DecodeError, Model
from fdecode.extend import check_model


def optimize(
    model: Model, *, compile: bool | None = None, live: bool = False, dtype: torch.dtype | None = None
) -> Model:
    """The model on the fastest kernels that are ready in seconds: the fast step on a CPU, and CUDA graphs on a GPU.

    Unless it is `live`, it is a snapshot, which does not see later changes to the module. Its logits differ from the
    original's by float rounding.

    >>> model = fd.wrap(torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9)))
    >>> fast = fd.optimize(model)
    >>> torch.equal(*(fd.generate(each, [[1, 2]], max_new_tokens=4) for each in (fast, model)))
    True

    Args:
        model: From `wrap`, or a `Model` of a module.
        compile: By default, our kernels are compiled for this CPU if they can be. False never compiles them. True also
            fuses a GPU's small operators, which may take a minute, and warns with the reason if anything falls short.
        live: Whether it follows the module's weights and adapters, as `wrap` does. `token_logprobs`, and any call that
            needs gradients, then goes to the module.
        dtype: The type to compute in, such as `torch.bfloat16` over float32 master weights. That is another model, as a
            quantized one is.
    """
    if _is_combined(model):
        return map_members(partial(optimize, compile=compile, live=live, dtype=dtype), model)
    _check_module(model, "optimize")
    check_flag("live", live)
    if model.parts.live is not None and not live:
        raise DecodeError("`model` is live. Give `live=True` to keep it so, or `fd.wrap(module)` for a snapshot.")
    old, compile, model = _method_of(model), compile if compile is None else bool(compile), _trained(model)
    dtype = checked_dtype(model, old.dtype if dtype is None and old is not None else dtype, live=live)
    if not model.parts.is_snapshot:
        model = _made(model, Method(compile, dtype=dtype), live=live)
    elif live:
        raise DecodeError("`model` is a snapshot, whose weights never change. Give `live=True` with `fd.wrap(module)`.")
    elif compile:
        model = _compiled(model, cast(Method, old))
    assert model.parts.method is not None
    if compile and (reason := model.parts.method.shortfall()):
        warnings.warn(reason, stacklevel=2)
    return model


def _made(model: Model, method: Method, *, live: bool) -> Model:
    if live and method.dtype is not None and model.differentiable:
        raise DecodeError(
            "With `differentiable=True`, `forward` would go to the module and ignore `dtype`. Wrap it without: "
            "`token_logprobs` has gradients anyway."
        )
    return follow(model, method) if live else build_snapshot(model, method)


def _compiled(snapshot: Model, method: Method) -> Model:
    """The snapshot, with what it lacks if it was made without `compile=True`."""
    if method.graphs is not None:
        with plainly():
            return snapshot if method.compile else with_graphs(snapshot, dataclasses.replace(method, compile=True))[0]
    if not isinstance(method.kernels, str) or method.bits is not None:  # quantized weights fit one kernel
        return snapshot
    method = Method(True, dtype=method.dtype, kernels=kernels_for(snapshot.device, compiles=True))
    if isinstance(method.kernels, str):
        return amend(snapshot, parts=dataclasses.replace(snapshot.parts, method=method))
    return build_snapshot(snapshot, method)


def quantize(model: Model, bits: int = 8) -> Model:
    """A snapshot whose linear layers have 8-bit or 4-bit weights, as fast as `optimize` can make it.

    It is another model: it gives other logits than the original, and takes none of its caches or saved states.

    >>> model = fd.wrap(torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9)))
    >>> decode = partial(fd.generate, model, [[1]], max_new_tokens=4)
    >>> torch.equal(decode(assistant_model=fd.quantize(model, bits=4)), decode())
    True

    Args:
        model: From `wrap` or `optimize`, or a `Model` of a module.
        bits: 8 or 4. The output layer keeps 8 either way.
    """
    if _is_combined(model):
        return map_members(partial(quantize, bits=bits), model)
    _check_module(model, "quantize")
    if isinstance(bits, bool) or not hasattr(bits, "__index__") or bits not in (8, 4):
        raise DecodeError(f"`bits` must be 8 or 4, got {bits!r}.")
    if (method := _method_of(model)) is None or method.bits is None:
        return build_snapshot(_trained(model), Method(method and method.compile, int(bits), method and method.dtype))
    if method.bits != bits:
        raise DecodeError(f"This model has {method.bits}-bit weights already. Quantize the original instead.")
    return model


def refresh(snapshot: Model, model: Model) -> Model:
    """A snapshot of the model's weights as they are now, made as `snapshot` was, without compiling or recording again.

    `snapshot` stays good, for the weights that it copied. On a GPU its graphs are captured anew, which a live model's
    are not.

    >>> module = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9))
    >>> old = fd.optimize(fd.wrap(module))
    >>> _ = torch.nn.init.constant_(module[1].bias[5], 100)
    >>> fd.generate(fd.refresh(old, fd.wrap(module)), [[1]], max_new_tokens=2).tolist()
    [[1, 5, 5]]
    """
    if _is_combined(snapshot) | _is_combined(model):
        return map_members(lambda member, old: refresh(old, member), model, snapshot)
    _check_module(model, "refresh")
    if (method := _method_of(snapshot)) is None:
        raise DecodeError("`snapshot` must come from `fd.optimize` or `fd.quantize`. The order is (snapshot, model).")
    if snapshot.parts.live is not None:
        raise DecodeError(
            "`snapshot` is live, and needs no `refresh`. For a snapshot, use `fd.optimize(fd.wrap(module))`."
        )
    if model.parts.is_snapshot:
        raise DecodeError("`model` is a snapshot, whose weights never change. Give `refresh` the model that you train.")
    if _kind_of(model) != _kind_of(snapshot):
        raise DecodeError(
            f"`snapshot` was made from {_kind_of(snapshot)}, but `model` is {_kind_of(model)}. Make a new one with "
            "`fd.optimize` or `fd.quantize`."
        )
    return build_snapshot(_trained(model), method)


def _trained(model: Model) -> Model:
    """For a live model, the one that it follows."""
    return model if model.parts.live is None else model.parts.live.source


def _kind_of(model: Model) -> str:
    module = model.parts.module
    return f"a {type(pretrained_in(module) or module).__name__} of {model.vocab_size} tokens on {model.device}"


def _is_combined(model: Model) -> bool:
    check_model(model)
    return model.parts.combination is not None


def _check_module(model: Model, function: str) -> None:
    if model.parts.module is None:
        raise DecodeError(f"`{function}` cannot find the weights of a bare function. Give it a module, or its method.")


def _method_of(model: Model) -> Method | None:
    method = model.parts.method
    return method.method if isinstance(method, Live) else cast(Method | None, method)
