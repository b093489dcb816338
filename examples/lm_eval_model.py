"""A model class for lm-evaluation-harness. A question runs once for all its choices, and shared examples only once."""

import copy
from itertools import groupby

import torch
from datasets import Dataset
from jaxtyping import Int
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.utils import make_table
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

import fdecode as fd


class FdecodeLM(HFLM):
    """`HFLM` for decoder-only models, with its own tokenizing, truncating and stopping, and our model calls."""

    def __init__(
        self, module: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, max_length: int = 0, **options: object
    ) -> None:
        self.fast, stand_in = fd.optimize(fd.wrap(module)), copy.copy(module)
        stand_in.generate = self._generate
        super().__init__(
            stand_in, "causal", tokenizer=tokenizer, max_length=max_length or None, **{"batch_size": 16} | options
        )

    def _generate(
        self, input_ids: Int[Tensor, "batch width"], max_length: int, **options: object
    ) -> Int[Tensor, "batch _"]:
        return fd.generate(self.fast, input_ids, max_new_tokens=max_length - input_ids.shape[1], **options)

    def _loglikelihood_tokens(self, requests: list[tuple], **_: object) -> list[tuple[float, bool]]:
        if not all(context and 0 < len(choice) <= self.max_length for _, context, choice in requests):
            raise ValueError(f"A request needs a context, and a continuation of 1 to {self.max_length} tokens.")
        room, results, last = self.max_length + 1, {}, []
        cut = [(context[len(choice) - room :], choice, at) for at, (_, context, choice) in enumerate(requests)]
        for context, group in groupby(sorted(cut), key=lambda request: request[0]):
            _, choices, places = zip(*group, strict=True)
            # The context's last token runs with the choices, so that a row may fill all of the model's positions.
            prompt, lead = (context[:-1], context[-1:]) if context[1:] else (context, [])
            budget = max(1, len(lead) + max(map(len, choices)) - 1)
            state = fd.init(self.fast, [prompt], [[1] * len(prompt)], max_new_tokens=budget, eos_token_id=[])
            # Sorted contexts often begin as the last one did, so each borrows that one's cache.
            last = [fd.forward(self.fast, fd.with_cache(state, *last))]
            for at, result in zip(places, self._scores(last[0], lead, choices), strict=True):
                results[at] = result
                if (key := requests[at][0]) is not None:
                    self.cache_hook.add_partial("loglikelihood", key, result)
        return [results[at] for at in range(len(requests))]

    def _scores(self, state: fd.State, lead: list[int], choices: tuple[list[int], ...]) -> list[tuple[float, bool]]:
        """Each choice's log-probability, and whether greedy decoding would give it."""
        tokens = pad_sequence([torch.tensor(lead + each) for each in choices], batch_first=True, padding_value=-1)
        tokens, forks = tokens.to(state.device), fd.select_rows(state, [0] * len(choices))
        ahead = fd.forward_each(self.fast, forks, tokens[:, :-1], mask=tokens[:, 1:] >= 0)
        logits, tokens = torch.stack([each.logits for each in ahead[len(lead) :]], dim=1), tokens[:, len(lead) :]
        sums = logits.log_softmax(-1).gather(2, tokens.clamp(min=0)[..., None])[..., 0].where(tokens >= 0, 0).sum(1)
        return list(zip(sums.tolist(), ((logits.argmax(-1) == tokens) | (tokens < 0)).all(1).tolist(), strict=True))


if __name__ == "__main__":
    name, cities = "HuggingFaceTB/SmolLM2-135M-Instruct", {"Peru": "Lima", "Kenya": "Nairobi", "Wales": "Cardiff"}
    data = Dataset.from_dict({"text": [f"The capital of {each} is" for each in cities], "label": range(len(cities))})
    task = {"task": "capitals", "custom_dataset": lambda **_: {"test": data}, "test_split": "test"}
    task |= {"output_type": "multiple_choice", "doc_to_text": "text", "doc_to_target": "label"}
    model = FdecodeLM(AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name))
    print(make_table(simple_evaluate(model, tasks=[task | {"doc_to_choice": list(cities.values())}])), end="")
