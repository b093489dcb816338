"""Snapshots of a `Model`, for inference."""

import warnings
from functools import partial
from typing import cast

from fdecode.api.snapshots import Method, build_snapshot, kernels_for
from fdecode.api.wrap import pretrained_in
from fdecode.core.model.combine import map_members
from fdecode.core.public import DecodeError, Model
from fdecode.extend import check_model


def optimize(model: Model, *, compile: bool | None = None) -> Model:
    """A snapshot of the model for inference, on the fastest kernels that are ready in seconds.

    It does not see later changes to the module. Its logits differ from the original's by float rounding.

    >>> model = fd.wrap(torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9)))
    >>> fast = fd.optimize(model)
    >>> torch.equal(*(fd.generate(each, [[1, 2]], max_new_tokens=4) for each in (fast, model)))
    True

    Args:
        model: From `wrap`, or a `Model` of a module.
        compile: By default, our kernels are compiled for this CPU if they can be, and the model takes the fast step if
            it can. True also warns with the reason if either fails. False never calls a compiler.
    """
    if _is_combined(model):
        return map_members(partial(optimize, compile=compile), model)
    _check_module(model, "optimize")
    if (method := _method_of(model)) is None:
        model = build_snapshot(model, Method(compiles=compile is None or bool(compile)))
    elif compile and isinstance(method.kernels, str) and method.bits is None:  # quantized weights fit one kernel
        kernels = kernels_for(model.device, compiles=True)
        if isinstance(kernels, str):
            warnings.warn(cast(str, Method(True, kernels=kernels).shortfall()), stacklevel=2)
            return model
        model = build_snapshot(model, Method(compiles=True, kernels=kernels))
    if compile and (reason := cast(Method, _method_of(model)).shortfall()) is not None:
        warnings.warn(reason, stacklevel=2)
    return model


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
        return build_snapshot(model, Method(compiles=method is None or method.compiles, bits=int(bits)))
    if method.bits != bits:
        raise DecodeError(f"This model has {method.bits}-bit weights already. Quantize the original instead.")
    return model


def refresh(snapshot: Model, model: Model) -> Model:
    """A snapshot of the model's weights as they are now, made as `snapshot` was, without compiling or recording again.

    `snapshot` stays good, for the weights that it copied.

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
    if model.parts.optimized:
        raise DecodeError("`model` is a snapshot, whose weights never change. Give `refresh` the model that you train.")
    if _kind_of(model) != _kind_of(snapshot):
        raise DecodeError(
            f"`snapshot` was made from {_kind_of(snapshot)}, but `model` is {_kind_of(model)}. Make a new one with "
            "`fd.optimize` or `fd.quantize`."
        )
    return build_snapshot(model, method)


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
    return cast(Method | None, model.parts.method)
