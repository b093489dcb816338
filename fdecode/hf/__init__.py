"""All that knows transformers. It is loaded on first use."""

from fdecode.hf.generate.adapters import processor, stop

__all__ = ["processor", "stop"]
