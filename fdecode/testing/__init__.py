"""The laws as seeded checks, for your own models, processors and steps. They need neither pytest nor transformers."""

from fdecode.testing.models import check_model
from fdecode.testing.processors import check_processor
from fdecode.testing.steps import check_step

__all__ = ["check_model", "check_processor", "check_step"]
