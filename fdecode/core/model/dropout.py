"""Find the layers that train mode makes random, or dependent on the batch."""

import re

from torch import nn

from fdecode.core.model.code import extends_library, library_of, names_in_forward

_RATE = re.compile("drop|jitter|noise")
_DRAW = re.compile(r"\w*dropout\w*|rand\w*|bernoulli_?|normal_?|uniform_?")


def is_random_in_training(layer: nn.Module) -> bool:
    kind = type(layer)
    names = names_in_forward(kind)
    configs = [getattr(vars(layer)[name], "__dict__", {}) for name in sorted(names & vars(layer).keys())]
    settings = {name: config[name] for config in configs for name in names & config.keys()} | vars(layer)
    rates = [value for name, value in settings.items() if type(value) in (int, float) and _RATE.search(name)]
    rates += [getattr(layer, "p", 0)] * ("Dropout" in kind.__name__)
    if "BatchNorm" in kind.__name__:
        return True
    if not extends_library(kind) and "training" not in names:
        return False
    if rates:
        return any(isinstance(rate, float) and rate > 0 for rate in rates)
    return library_of(kind) is None and "training" in names and any(map(_DRAW.fullmatch, names))
