"""Tell for certain whether a model is still the same, for those who keep caches on others' behalf."""

from collections.abc import Hashable

from fdecode.core.base.tracing import autocast_type
from fdecode.core.model.model import Model, check_model


def weights_checksum(model: Model) -> Hashable | None:
    """A value that changes with any of the model's weights, buffers or settings. It costs about a decode step.

    It is None for a model that may read what cannot be checked: a bare function, a sharded model, or one with hooks or
    a replaced `forward`.

    >>> model = fd.wrap(table := torch.nn.Embedding(99, 99))
    >>> before = fd.extend.weights_checksum(model)
    >>> table.weight.data[5, 7] += 1
    >>> fd.extend.weights_checksum(model) == before
    False
    """
    check_model(model)
    version, values = model.weights.version(), model.weights.checksum()
    return None if values is None else (version, values, autocast_type(model.device))
