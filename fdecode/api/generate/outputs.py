"""What `generate` returns."""

from collections.abc import Mapping

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fdecode.api.generate.options import Options, kinds_of_draft
from fdecode.core.base.torch_internals import PyTree
from fdecode.core.public import State
from fdecode.loops.decoding import Decoding
from fdecode.processors.compose import Processor, apply_processor
from fdecode.processors.rule import Logits
from fdecode.steps.beams.state import BeamState

_FIELDS = (
    *("sequences", "scores", "logits", "attentions", "hidden_states", "cross_attentions", "state"),
    *("sequences_scores", "beam_indices"),
    *("encoder_attentions", "encoder_hidden_states", "decoder_attentions", "decoder_hidden_states"),
)


class GenerateOutput(dict[str, PyTree]):
    """Stands in for a `ModelOutput` where transformers is not installed. A field that was not asked for is None."""

    def __getattr__(self, name: str) -> PyTree:
        if name not in _FIELDS:
            raise AttributeError(f"The output of `generate` has no `{name}`. It has {', '.join(_FIELDS)}.")
        return self.get(name)


class OutputCollector:
    """A processor that applies `process`, and keeps what the `output_*` options ask for at each step."""

    def __init__(self, process: Processor | None, options: Options) -> None:
        self.process, self.options = process, options
        self.drafts = bool(kinds_of_draft(options))
        self.steps: dict[str, list[PyTree]] = {}

    @property
    def rowwise_if(self) -> tuple[object, ...]:
        return (self.process,)  # what it keeps is never read back

    def __call__(self, logits: Logits, state: State) -> Logits:
        scores, record = apply_processor(self.process, logits, state), state.record
        side = "" if state.prompt.encoder is None else "decoder_"
        values = {
            "scores": scores if self.options.output_scores else None,
            "logits": state.logits if self.options.output_logits else None,
            f"{side}hidden_states": record.hidden_states,
            f"{side}attentions": record.attentions,
            "cross_attentions": record.cross_attentions,
        }
        for name, value in values.items():
            if value is not None and self.drafts:
                _write_by_position(self.steps.setdefault(name, []), value, state)
            elif value is not None:
                self.steps.setdefault(name, []).append(value)
        return scores

    def scores(self) -> tuple[Float[Tensor, "_ _"], ...] | None:
        return tuple(self.steps["scores"]) if "scores" in self.steps else None

    def output(self, prompts: Int[Tensor, "prompts width"], search: Decoding) -> Mapping[str, PyTree]:
        state = search.state
        once = {name: getattr(state.record, name) for name in ("encoder_attentions", "encoder_hidden_states")}
        if isinstance(search, BeamState):
            once |= {"sequences_scores": search.scores, "beam_indices": search.beam_indices}
        count = state.new_ids.shape[1] if self.drafts else None
        by_step = {name: tuple(steps[:count]) for name, steps in self.steps.items()}
        once = {name: value for name, value in once.items() if value is not None}
        output = GenerateOutput(sequences=sequences_of(prompts, state), **by_step, **once, state=state)
        try:
            from fdecode.hf.generate.outputs import model_output
        except ImportError:
            return output
        return model_output(output, has_encoder=state.prompt.encoder is not None)


def _write_by_position(steps: list[Logits], scores: Logits, state: State) -> None:
    """Store each live row's scores under its own step. A drafter may try a step too, and the last try counts."""
    for row, (step, finished) in enumerate(zip(state.new_length.tolist(), state.finished.tolist(), strict=True)):
        if not finished:
            steps += [torch.zeros_like(scores) for _ in range(step + 1 - len(steps))]
            steps[step][row] = scores[row]


def sequences_of(prompts: Int[Tensor, "prompts width"], state: State) -> Int[Tensor, "batch length"]:
    """Each prompt as it was given, then the new tokens of each of its rows, then padding."""
    prompts = prompts.repeat_interleave(state.batch_size // len(prompts), dim=0)
    return torch.cat([prompts, state.new_ids[:, : int(state.new_length.max())]], dim=1)
