"""Root-mean-square norms in half the operations. Every model has its own class for them, so they are found by trial."""

import inspect

import torch
from jaxtyping import Float
from torch import Tensor, nn


class FusedRMSNorm(nn.Module):
    """`x * gain / sqrt(mean(x ** 2) + eps)`, as `x * (gain * sqrt(n)) / hypot(|x|, sqrt(n * eps))`."""

    gain: Tensor
    floor: Tensor

    def __init__(self, weight: Float[Tensor, "width"], offset: float, eps: float) -> None:
        super().__init__()
        self.weight = weight.detach().clone()  # some models ask it for its type
        self.register_buffer("gain", (self.weight + offset) * len(weight) ** 0.5)
        self.register_buffer("floor", self.weight.new_tensor((len(weight) * eps) ** 0.5))

    def forward(self, inputs: Float[Tensor, "*rows width"]) -> Float[Tensor, "*rows width"]:
        return (inputs * self.gain).div_(torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).hypot_(self.floor))


def fuse_rms_norm(layer: nn.Module) -> nn.Module | None:
    """The tuning rule for a layer of one weight vector that gives an RMS norm's results on small and large inputs."""
    weight, eps = getattr(layer, "weight", None), getattr(layer, "variance_epsilon", getattr(layer, "eps", None))
    if type(weight) is not nn.Parameter or not isinstance(eps, float) or len(layer.state_dict()) != 1:
        return None
    one_input = len(inspect.signature(layer.forward).parameters) == 1
    if not one_input or weight.ndim != 1 or weight.dtype != torch.float32 or not weight.is_cpu:
        return None
    probe = torch.randn(3, len(weight), generator=torch.Generator().manual_seed(0)) + 1
    probe = (probe * torch.tensor([[eps**0.5], [1.0], [1e3]]))[None]
    try:
        expected = layer(probe.clone())
    except (RuntimeError, ValueError):  # it normalises another axis
        return None
    candidates = (FusedRMSNorm(weight, offset, eps) for offset in (0, 1))  # Gemma's weights count from 1
    fits = (each for each in candidates if expected.shape == probe.shape and each(probe).allclose(expected, 1e-5, 1e-6))
    return next(fits, None)
