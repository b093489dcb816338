"""A fixed sample of the census: a family for each way of going wrong that it has found."""

import re

import pytest

from tests.census import check
from tests.census.__main__ import PAGE, marked
from tests.census.check import REFUSED, RIGHT, SHARED

SAMPLE = {
    "OlmoForCausalLM": SHARED,
    "MoshiForCausalLM": SHARED,  # its config names a window that its masks lack
    "Phi4MultimodalForCausalLM": SHARED,  # it has towers with position tables of their own
    "Lfm2ForCausalLM": SHARED,  # its default config has none of the convolutions that its checkpoints have
    "RwkvForCausalLM": RIGHT,  # its cache serves one row
    "FSMTForConditionalGeneration": RIGHT,  # it has no causal mask once it has a cache
    "ReformerModelWithLMHead": RIGHT,  # it does arithmetic on its mask
    "ZambaForCausalLM": SHARED,  # its scan starts from zero
    "ZayaForCausalLM": SHARED,  # it records no states, and its mixer is inside its attention
    "Gemma4ForConditionalGeneration": SHARED,  # its default config has no layers that share a cache
    "InklingForCausalLM": RIGHT,  # it has convolutions, and a bias that keeps it from being packed
    "DoryForCausalLM": RIGHT,  # it adds layers to its cache
    "Inkling2LoopForCausalLM": RIGHT,  # and so does this, by copying some
    "AriaForConditionalGeneration": SHARED,  # its projector has `in_features`, and mixes an image's patches
    "MossTranscribeDiarizeForConditionalGeneration": RIGHT,  # it has a RoPE, and takes no positions
    "GitForCausalLM": RIGHT,  # it counts on an image in its cache
    "LlavaOnevision15ForConditionalGeneration": SHARED,  # its token types reach its attention
    "Blip2ForConditionalGeneration": RIGHT,  # it cannot run without an image
    "ProphetNetForCausalLM": REFUSED,
    "MusicgenForCausalLM": REFUSED,
    "XLNetLMHeadModel": REFUSED,
}


@pytest.mark.parametrize("name", SAMPLE)
@pytest.mark.rotates(3)
def test_a_family_is_as_the_manual_says(name):
    verdict, kind = check.verdict(name), SAMPLE[name]
    assert verdict.kind == kind, verdict.reason
    assert kind != REFUSED or name in verdict.reason
    assert kind != RIGHT or verdict.reason or name.startswith("FSMT")
    listed = re.search(rf"^\| {kind.capitalize()} \| \d+ \| (.*) \|$", PAGE.read_text(), re.M)
    assert marked(name, verdict) in listed[1].split(", ")
