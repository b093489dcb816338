"""A model class for lm-evaluation-harness. A question runs once for all its choices, and shared examples only once."""

from itertools import groupby

from datasets import Dataset
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, resolve_max_length
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window, make_table
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

import fdecode as fd


class FdecodeLM(TemplateLM):
    """For decoder-only models, in place of `HFLM`: `lm_eval.simple_evaluate(FdecodeLM(module, tokenizer), ...)`."""

    eot_token_id = prefix_token_id = 0  # properties in the base class, and set below

    def __init__(self, module: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, max_length: int = 0) -> None:
        super().__init__()
        self.model, self.tokenizer, self.eot_token_id = fd.optimize(fd.wrap(module)), tokenizer, tokenizer.eos_token_id
        self.prefix_token_id = self.eot_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self.max_length = max_length or resolve_max_length(module.config, tokenizer)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens is not False)

    def _start(self, context: list[int], budget: int) -> fd.State:
        return fd.init(self.model, [context], [[1] * len(context)], max_new_tokens=budget, eos_token_id=[])

    def _is_greedy(self, state: fd.State, tokens: list[int]) -> bool:
        for token in tokens:
            if (state := fd.forward(self.model, state)).logits.argmax() != token:
                return False
            state = fd.append(state, [token])
        return True

    def _loglikelihood_tokens(self, requests: list[tuple], **_: object) -> list[tuple[float, bool]]:
        room, results, last = min(self.max_length + 1, self.model.max_positions or 2**31), {}, []
        cut = [(context[-max(1, room - len(choice)) :], choice, at) for at, (_, context, choice) in enumerate(requests)]
        for context, group in groupby(sorted(cut), key=lambda request: request[0]):
            _, choices, places = zip(*group, strict=True)
            # Sorted contexts often begin as the last one did, so each borrows that one's cache.
            state = fd.forward(self.model, fd.with_cache(self._start(context, max(map(len, choices))), *last))
            scores, last = fd.score(self.model, state, choices)[0].tolist(), [state]
            for at, choice, score in zip(places, choices, scores, strict=True):
                results[at] = score, self._is_greedy(state, choice)
        return [results[at] for at in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        def total(text: str) -> float:
            windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
            pairs = map(make_disjoint_window, windows)
            return sum(fd.score(self.model, self._start(context, 0), [rest]).item() for context, rest in pairs)

        return [total(*request.args) for request in requests]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        texts = []
        for (_, settings), batch in groupby(enumerate(requests), key=lambda each: (each[0] // 16, each[1].args[1])):
            options = dict(normalize_gen_kwargs(settings), tokenizer=self.tokenizer, return_dict_in_generate=True)
            budget, until = options.pop("max_gen_toks"), [*filter(None, options.pop("until")), self.tokenizer.eos_token]
            prompts = [self.tok_encode(request.args[0])[budget - self.max_length :] for _, request in batch]
            output = fd.generate(self.model, prompts, max_new_tokens=budget, stop_strings=until, **options)
            texts += fd.texts(output.state, self.tokenizer)
        return texts


if __name__ == "__main__":
    name, cities = "HuggingFaceTB/SmolLM2-135M-Instruct", {"Peru": "Lima", "Kenya": "Nairobi", "Wales": "Cardiff"}
    data = Dataset.from_dict({"text": [f"The capital of {each} is" for each in cities], "label": range(len(cities))})
    task = {"task": "capitals", "custom_dataset": lambda **_: {"test": data}, "test_split": "test"}
    task |= {"output_type": "multiple_choice", "doc_to_text": "text", "doc_to_target": "label"}
    model = FdecodeLM(AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name))
    print(make_table(simple_evaluate(model, tasks=[task | {"doc_to_choice": list(cities.values())}])), end="")
