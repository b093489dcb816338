"""A second device, made of the CPU. It is as strict as an accelerator, and counts how often the host would wait for it.

- It refuses operands on two devices, as CUDA does, and float64, as MPS does.
- A wait is what `torch.cuda.set_sync_debug_mode` warns of: reading a value, a copy to the host, a blocking copy from
  it, and an operator whose result's shape depends on values.

torch has one such device for each process, and cannot remove it, so tests use it in a process of their own.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"

aten = torch.ops.aten
_CPU = torch.device("cpu")
_COPIES = (aten._to_copy, aten.copy_)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_READS = (aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select, aten.bincount)
_READS += (aten._unique2, aten.unique_dim, aten.unique_consecutive)
_FACTORIES = ("empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step", "eye", "eye.m")

_debug_mode = "default"
_interpreting = threading.Lock()  # Triton's interpreter keeps its state in globals
thread = threading.local()  # its `capturing` is the graph of `stand_in_cuda.py` that records its operators


class OnStandIn(Tensor):
    """A tensor of the stand-in. Its values are in `held`, on the CPU."""

    held: Shaped[Tensor, "..."]
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held: Shaped[Tensor, "..."]) -> "OnStandIn":
        if held.dtype is torch.float64:
            raise TypeError("The stand-in has no float64.")
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = Tensor._make_wrapper_subclass(cls, held.shape, **layout, device=device())
        tensor.held = held
        return tensor

    def __repr__(self) -> str:
        return f"OnStandIn({self.held!r})"

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def __deepcopy__(self, memo: dict[int, object]) -> "OnStandIn":
        copy = OnStandIn(self.held.clone())
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return OnStandIn, (self.held,)

    def data_ptr(self) -> int:
        return self.held.data_ptr()

    def record_stream(self, stream: object) -> None:
        """Its memory is freed when it is dropped, since no work is ever queued."""

    @property
    def data(self) -> "OnStandIn":
        return OnStandIn(self.held)

    @data.setter
    def data(self, other: "OnStandIn") -> None:
        Tensor.data.__set__(self, other)
        self.held = other.held

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        if _is_composite(operator):  # such an operator comes whole where autograd is skipped
            return operator.decompose(*args, **kwargs or {})
        return _run(operator, *args, **kwargs or {})


@functools.cache
def device() -> torch.device:
    """The stand-in, which is set up on first use."""
    _setup_privateuseone_for_python_backend(NAME)
    backend = getattr(torch, NAME)  # it draws from the CPU's generator, and so has no state of its own
    backend.get_rng_state, backend.set_rng_state = lambda device: torch.empty(0), lambda state, device: None
    backend.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    device.library = library = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does
    for name in _FACTORIES:
        packet, _, overload = name.partition(".")
        library.impl(
            name, functools.partial(_run, getattr(getattr(aten, packet), overload or "default")), "PrivateUse1"
        )
    library.impl(
        "_copy_from", lambda source, into, quick=False: _run(aten.copy_.default, into, source, quick), "PrivateUse1"
    )
    library.impl("linear", _autocast_linear, "AutocastPrivateUse1")
    device.others = torch.library.Library("_", "IMPL")
    device.others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return torch.device(NAME, 0)


def _autocast_linear(*tensors: Shaped[Tensor, "..."] | None) -> Shaped[Tensor, "..."]:
    """The one operator that follows autocast."""
    dtype = torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        return torch.nn.functional.linear(*(None if each is None else each.to(dtype) for each in tensors))


def set_sync_debug_mode(mode: str) -> None:
    """As `torch.cuda`'s: with "warn", each wait is a warning."""
    global _debug_mode
    _debug_mode = mode


def note_wait(cause: object) -> None:
    if _debug_mode == "warn":
        warnings.warn(f"called a synchronizing operation: {cause}", stacklevel=4)


class _Kernel:
    """An operator, as the CPU runs it."""

    def __init__(self, operator: Any) -> None:
        self.operator, self._schema = operator, operator._schema

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.operator is aten.histc.default:  # which takes integers only on CUDA
            return self.operator(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        if self.operator.namespace != "fdecode":
            return self.operator(*args, **kwargs)
        with _interpreting:
            return self.operator(*args, **kwargs)


@functools.cache
def _is_composite(operator: Any) -> bool:
    return operator.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)


def _run(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the operator on the CPU, after what a real device would check."""
    packet = operator.overloadpacket
    if packet not in _COPIES:  # the CPU may give a single number, or indices
        _each_tensor(_refuse_cpu, (args[0], args[2:]) if packet in _INDEXING else (args, list(kwargs.values())))
    args, given = (
        _each_tensor(_held, on_device := args),
        {name: _each_tensor(_held, each) for name, each in kwargs.items()},
    )
    given |= {"device": _CPU} if "device" in given else {}
    graph, is_download = getattr(thread, "capturing", None), packet is aten._to_copy and kwargs.get("device") == _CPU
    is_upload = packet in _COPIES and on_device[packet is aten.copy_].is_cpu
    if graph is not None and (is_upload or _waits(operator, on_device, kwargs)):
        raise RuntimeError(f"{operator} moves values between the host and the device, which a capture cannot hold.")
    if is_download and kwargs.get("non_blocking"):
        return getattr(torch, NAME).copy_later(args[0])
    if _waits(operator, on_device, kwargs):
        note_wait(operator)
    kernel = _Kernel(operator)
    result = kernel(*args, **given) if graph is None else graph.record(kernel, args, given)
    if not operator._schema.is_mutable:
        return result if kwargs.get("device") == _CPU else _each_tensor(OnStandIn, result)
    changed = kwargs.get("out", on_device[0])
    if changed.shape != result.shape:
        raise NotImplementedError(f"The stand-in cannot change a shape in place, as {operator} does.")
    return changed


def _each_tensor(change: Callable[[Shaped[Tensor, "..."]], object], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)([_each_tensor(change, each) for each in value])
    return change(value) if isinstance(value, Tensor) else value


def _held(tensor: Shaped[Tensor, "..."]) -> Shaped[Tensor, "..."]:
    return getattr(tensor, "held", tensor)


def _refuse_cpu(tensor: Shaped[Tensor, "..."]) -> None:
    if tensor.is_cpu and tensor.ndim:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {NAME} and cpu.")


def _waits(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    packet = operator.overloadpacket
    if packet is aten._to_copy:
        return kwargs.get("device") == _CPU or (args[0].is_cpu and not kwargs.get("non_blocking"))
    if packet is aten.copy_:
        return args[0].is_cpu or (args[1].is_cpu and not any(args[2:]))
    if packet in _INDEXING:
        return any(each is not None and (each.is_cpu or each.dtype is torch.bool) for each in args[1])
    return packet in _READS or (operator is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None)
