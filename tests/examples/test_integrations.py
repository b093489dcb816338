"""The recipes for TRL and lm-evaluation-harness, against those libraries. They come with the `recipes` extra."""

import copy
import json
import runpy

import pytest
import torch

from tests.cli.support import TOKENIZER, tiny_llama
from tests.support import real
from tests.support.spies import tokens_run
from tests.torchrun import accelerate_launch

pytestmark = [pytest.mark.real, pytest.mark.slow]

FACTS = [
    ("The capital of France is", "the city of Paris"),
    ("The opposite of hot is", "cold"),
    ("A week has", "seven days"),
    ("Bees make", "sweet honey"),
]
TASKS = {
    "choices": {
        "output_type": "multiple_choice",
        "doc_to_choice": [answer for _, answer in FACTS],
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_mutual_info"}],
    },
    "likelihood": {"output_type": "loglikelihood", "doc_to_target": " {{answer}}", "num_fewshot": 0},
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "{{(question + ' ' + answer + '. ') * 9}}",
        "num_fewshot": 0,
    },
    "generation": {
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 6, "do_sample": False, "repetition_penalty": 1.3},
    },
}


@pytest.mark.parametrize(("name", "max_length"), [(real.SMOLLM, 0), (real.DISTILGPT2, 24)])
def test_the_harness_class_gives_the_scores_of_hflm(name, max_length, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path))
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.models.huggingface import HFLM

    from examples.lm_eval_model import FdecodeLM

    lines = [{"question": question, "answer": answer, "label": at} for at, (question, answer) in enumerate(FACTS)]
    (path := tmp_path / "facts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(path)}}, "test_split": "test"}
    common = data | {"doc_to_text": "question", "num_fewshot": 2}

    def answers(model):
        tasks = [{"task": task} | common | config for task, config in TASKS.items()]
        samples = lm_eval.simple_evaluate(model, tasks=tasks, bootstrap_iters=0)["samples"]
        return {task: [sample["filtered_resps"] for sample in samples[task]] for task in TASKS}

    module, tokenizer = real.load(name)
    ours = answers(FdecodeLM(module, tokenizer, max_length))
    theirs = answers(HFLM(module, tokenizer=tokenizer, max_length=max_length or None))
    assert ours.pop("generation") == theirs.pop("generation")
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)
    assert max_length or {is_greedy for row in ours["choices"] for _, is_greedy in row} == {False, True}


def test_the_harness_class_encodes_generates_and_refuses_as_hflm_does():
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from examples.lm_eval_model import FdecodeLM

    module, tokenizer = tiny_llama(), copy.deepcopy(TOKENIZER)  # it spells spaces as SentencePiece does, and adds a bos
    ours, theirs = FdecodeLM(module, tokenizer, 40), HFLM(module, tokenizer=tokenizer, max_length=40)

    def ask(model, kind, *arguments):
        return getattr(model, kind)([Instance(kind, {}, each, at) for at, each in enumerate(arguments)])

    prompts = [(text, {"until": ["zz"], "max_gen_toks": 5}) for text in ("a", "the sky", "<s>so", "b c", "é")]
    assert ask(ours, "generate_until", *prompts) == ask(theirs, "generate_until", *prompts)
    pairs = [("<s>the sky", " is"), ("", "blue"), ("a" * 60, " b")]
    torch.testing.assert_close(*(ask(each, "loglikelihood", *pairs) for each in (ours, theirs)), atol=2e-3, rtol=0)
    for model in (ours, theirs):
        with pytest.raises((AssertionError, ValueError)):
            ask(model, "generate_until", ("a", {"max_gen_toks": 40}))


def test_trl_trains_on_our_rollouts_whose_logprobs_follow_its_weights(monkeypatch):
    pytest.importorskip("trl")
    from examples import trl_rollout

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    trainer = trl_rollout.main(steps=3)
    rewards = [log["reward"] for log in trainer.state.log_history[:3]]
    assert rewards[-1] > rewards[0]
    for prompt in ("Seven and eight and nine and", [{"role": "user", "content": "Count."}]):
        with tokens_run(trainer.model) as counts:
            output = trainer.rollout_func([prompt] * 2, trainer)
        assert len(output["prompt_ids"][0]) in counts and "forward" in vars(trainer.model)
        assert output["completion_ids"][0] != output["completion_ids"][1] and trainer.model.training
        first, new = output["prompt_ids"][1], output["completion_ids"][1]
        logits = trainer.model(torch.tensor([first + new])).logits[0, len(first) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(new)), new]
        torch.testing.assert_close(torch.tensor(output["logprobs"][1]), expected, atol=2e-3, rtol=0)
    trainer.generation_kwargs |= {"eos_token_id": [7, 8], "sequence_bias": [[[8], 99.0]]}
    assert trainer.rollout_func(["One and"], trainer)["completion_ids"] == [[8]]


def test_trl_trains_on_two_ranks_in_mixed_precision(monkeypatch):
    pytest.importorskip("trl")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    done = accelerate_launch("tests.examples.trl_ranks")
    assert "<0 done>" in done.stdout and "<1 done>" in done.stdout, done.stdout + done.stderr


def test_the_harness_example_prints_what_the_manual_shows(capsys):
    pytest.importorskip("lm_eval")
    runpy.run_path(real.DATA.parents[1] / "examples" / "lm_eval_model.py", run_name="__main__")
    assert (
        f"lm_eval_model.py\n{capsys.readouterr().out}```" in (real.DATA.parents[1] / "docs" / "recipes.md").read_text()
    )
