"""The requests that every engine is timed on."""

from dataclasses import dataclass

MODELS = ("GPT-2", "SmolLM2-135M", "t5-small")
NEW_TOKENS = 48


@dataclass(frozen=True)
class Case:
    """`samples` is how many are drawn for each prompt. With none, decoding is greedy, or by beams."""

    name: str
    batch: int = 1
    length: int = 32
    beams: int = 1
    samples: int = 0

    @property
    def results(self) -> int:
        return self.batch * max(self.samples, 1)


CASES = (
    Case("greedy, batch 1"),
    Case("greedy, batch 8", batch=8),
    Case("sampled, batch 1", samples=1),
    Case("4 beams", beams=4),
    Case("4 beams, 512-token prompt", length=512, beams=4),
    Case("8 samples, 512-token prompt", length=512, samples=8),
)
