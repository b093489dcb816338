"""Keep the whole weights of models under `fully_shard` on each rank, so that a rollout gathers them only once."""

from collections.abc import Hashable, Sequence

from torch import nn

from fdecode.core.base.memory import free_bytes
from fdecode.core.base.torch_internals import stay_gathered
from fdecode.core.model.model import Model


def fit_gathered(models: Sequence[Model], ranks: int) -> bool:
    """Whether they would leave half of this rank's free memory for the cache. Ranks on a CPU may share theirs."""
    device, size = models[0].device, sum(model.weight_bytes for model in models if _units(model))
    return 2 * size * (ranks if device.type == "cpu" else 1) <= free_bytes(device)


class Gathered:
    """From its making until `close`, each shard unit keeps the weights that its first call gathers."""

    def __init__(self, models: Sequence[Model]) -> None:
        self.models = [model for model in models if _units(model)]
        self.units = list(dict.fromkeys(unit for model in self.models for unit in _units(model)))
        self.drop()
        self.undos = [stay_gathered(unit) for unit in self.units]

    def are_stale(self) -> bool:
        """Whether the shards have been updated since they were gathered."""
        return self._updates() != self.updates

    def drop(self) -> None:
        self.updates = self._updates()
        for unit in self.units:
            unit.reshard()  # pyright: ignore[reportCallIssue]

    def close(self) -> None:
        for undo in reversed(self.undos):
            undo()
        self.drop()

    def _updates(self) -> Hashable:
        return tuple((version.updates, version.held) for version in (model.weights.version() for model in self.models))


def _units(model: Model) -> list[nn.Module]:
    layers = () if model.parts.module is None else model.parts.module.modules()
    return [layer for layer in layers if hasattr(type(layer), "set_reshard_after_forward")]
