"""Find the transformers model inside the modules that are put around one for training or speed."""

from collections.abc import Iterator

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from transformers import PreTrainedModel

from fdecode.core.base.torch_internals import inside_fsdp, uncompiled


def nesting(module: object) -> Iterator[object]:
    """The module, and each that is wrapped in it, down to the first that is no known wrapper."""
    yield module
    if isinstance(module, PreTrainedModel) or not isinstance(module, nn.Module):
        return
    if isinstance(module, DataParallel | DistributedDataParallel):
        yield from nesting(module.module)
    elif (inner := inside_fsdp(uncompiled(module))) is not module:
        yield from nesting(inner)
    elif type(module).__module__.startswith("peft.") or hasattr(type(module), "get_base_model"):
        children = dict(module.named_children())
        yield from nesting(children.get("base_model", children.get("model")))


def inner_model(module: object) -> PreTrainedModel | None:
    *_, innermost = nesting(module)
    return innermost if isinstance(innermost, PreTrainedModel) else None


def without_data_parallel(module: nn.Module) -> tuple[nn.Module, nn.Module | None]:
    """The module to decode with, and the one to call for a graph, if DDP must see that to average the gradients."""
    parallel = [each for each in nesting(module) if isinstance(each, DataParallel | DistributedDataParallel)]
    if not parallel:
        return module, None
    return parallel[-1].module, module if isinstance(parallel[-1], DistributedDataParallel) else None


def generation_config_of(module: object) -> object:
    """The outermost one: PEFT keeps a config that is set on it to itself, until it generates."""
    return next((own for each in nesting(module) if (own := getattr(each, "generation_config", None))), None)
