"""Read transformers' configs, without changing them."""

from transformers import GenerationConfig
from transformers.integrations import deepspeed

from fdecode.core.public import DecodeError


def uses_zero3() -> bool:
    return deepspeed.is_deepspeed_zero3_enabled()


def set_fields(config: object) -> dict[str, object]:
    """The fields that are set, among those that transformers' generic `generate` reads."""
    if not isinstance(config, GenerationConfig):
        raise DecodeError(f"`generation_config` must be a GenerationConfig, got {type(config).__name__}.")
    known = vars(GenerationConfig()).keys() - {"transformers_version"}
    fields = {name: getattr(config, name, None) for name in known if not name.startswith("_")}
    return {name: value for name, value in fields.items() if value is not None}
