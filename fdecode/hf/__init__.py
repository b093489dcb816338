"""All that knows transformers. It is loaded on first use."""

from fdecode.hf.generate.adapters import processor, stop
from fdecode.hf.heads.eagle import Eagle3

__all__ = ["Eagle3", "processor", "stop"]
