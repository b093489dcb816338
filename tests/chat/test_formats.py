"""What a template renders reads back as itself, and what follows a turn is the template's own text."""

from collections import Counter

import pytest

import fdecode as fd
from tests.support.chats import grammar_trip, outcome_of, published, round_trip, said, tokenizer_for
from tests.support.templates import TEMPLATES

PUBLISHED = published()
NAMED = ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "gptoss", "llama3_1", "gemma4"]
with_trl = pytest.mark.skipif(not PUBLISHED, reason="TRL has the published templates")


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("tags", ["added", "special", "text"])
def test_calls_parse_back_and_their_results_go_in_as_the_template_has_them(name, tags):
    round_trip(TEMPLATES[name], tags)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("tags", ["added", "special", "text"])
@pytest.mark.rotates(2, tags=["added"])
def test_the_grammar_allows_the_templates_calls_and_only_valid_ones(name, tags):
    grammar_trip(TEMPLATES[name], tags)


@with_trl
@pytest.mark.slow
def test_every_published_template_is_right_or_refused():
    """`python -m bench chat` counts them."""
    outcomes = {name: outcome_of(path.read_text()) for name, path in PUBLISHED.items()}
    counts = Counter(outcomes.values())
    assert {outcomes[name] for name in NAMED} == {"right"} and counts["right"] >= 9 * counts["refused"]


@with_trl
@pytest.mark.slow
@pytest.mark.parametrize("name", [*NAMED, "deepseekv4_1_flash", "glm5", "inkling", "lfm2_2_5_v3", "mistral_nemo"])
def test_the_grammar_follows_published_templates(name):
    grammar_trip(PUBLISHED[name].read_text())


@with_trl
@pytest.mark.slow
def test_no_published_template_drops_a_developers_message():
    kept = 0
    for path in PUBLISHED.values():
        chat = fd.Chat(tokenizer := tokenizer_for(path.read_text()))
        try:
            ids = chat.inputs([said("developer", "Be brief."), said("user", "Hello")])["input_ids"]
        except fd.DecodeError:
            continue
        assert "Be brief." in tokenizer.decode(ids[0]), path.stem
        kept += 1
    assert kept > 0.9 * len(PUBLISHED)
