"""The tests that `make test-oldest` leaves out, since they assert what only newer versions have."""

import re

import pytest
import torch
import transformers
from packaging.version import Version

_RECURRENT = r".*\[(lengths1-)?(mamba|jamba|lfm2)\]"
_REASONS = {
    "it records no recurrent states, so a rewind or a chunk costs more": [
        rf"test_(a_draft_model_that_cannot_rewind_far|rejections_cost){_RECURRENT}",
        rf"test_(a_ragged_rewind_after|each_token_runs_once){_RECURRENT}",
        r"test_steps_forks_and_turns.*jamba\]",
        rf"test_(max_tokens_serves_the_nearest|any_kind_of_cache_is_lent|copies_of_a_long_prompt){_RECURRENT}",
    ],
    "its recurrent layers are not packed, and go on from a checkpoint only by one token": [
        r"test_checkpoints.py::test_(a_(donor|far|loop|rejected|scan|tree)|a_row_that_ends.*False|one_row|tokens_that)",
        r"test_(they_run_as_few_tokens|a_copy_of_a_state_goes).*(qwen3_5|qwen3_next|nemotron_h|lfm2|mamba)",
        r"test_(a_cache_is_lent_only|a_group_runs_its|a_new_question|a_training_pass_encodes).*qwen3_5",
        r"test_a_late_image|test_a_model_in_16_bits_whose|test_searches_run_a_common.*qwen3_5",
        r"test_(architectures|experts).py.*(qwen3_5|qwen3_next|nemotron_h|lfm2|wide|checkpoint)",
        r"test_(steering_starts|each_tokens_experts|a_training_pass_uses|the_fast_step_records).*(qwen3_5|nemotron)",
        r"test_they_are_those_of_an_uncached_pass.*(qwen3_5|jamba)",
        r"has_no_fast_step.*recurrent layers",
        r"\[(Lfm2|Zamba|Zaya)ForCausalLM\]",
        r"test_later_media.py::test_(only_the_new_turn|rows_that_differ|a_whole_conversation|a_placeholder).*qwen3_5",
    ],
    "its GPT-J and its soft cap cannot be packed": [
        r"(test_nothing_twice|test_copies_of_a_long_prompt|test_steps_and_draft_checks).*gptj\]",
        r"test_fast_step.py::test_the_laws_hold\[gptj\]",
        r"\[a soft cap\]",
    ],
    "its Aria has no fast step": [r"\[AriaForConditionalGeneration\]"],
    "its Doge and its FSMT are refused": [r"\[a mask of its own\]", r"\[FSMTForConditionalGeneration\]"],
    "it cannot run multi-token layers one by one": [r"test_heads.py.*multi-token( layers)?\]"],
    "its pipeline cannot batch scores": [r"test_the_text_pipeline\[options1\]"],
    "its `generate` and its processors differ from today's, which ours follow": [
        r"test_all_constraints_together|test_users_objects_are_called|test_what_the_hook_cannot_carry",
        r"test_the_scores_are_transformers\[(bias|bad words)\]",
    ],
    "its `set_attn_implementation` does not reach T5's decoder": [
        r"test_(every_search_runs_from_embeddings|the_outputs_are_transformers|hidden_states_and_attentions).*t5\]"
    ],
    "it lacks the class or the method": [
        r"\[(Dory|Inkling2Loop|LlavaOnevision15|MossTranscribeDiarize)For",
        "test_lora_with_gradient_checkpointing",
        "test_a_router_that_can_skip",
    ],
    "it cannot keep control tokens as text": [
        "test_chats_reach_the_template|test_text_stays_text_wherever|test_a_real_model_sees"
    ],
}


def skip_if_too_old(item):
    if torch.__version__ < "2.12" and item.nodeid.endswith("recompile_limit[gpt2-True]"):
        item.add_marker(pytest.mark.skip(reason="torch 2.11 takes more graphs for a beam step"))
    if Version(transformers.__version__) < Version("5.25"):
        for reason, patterns in _REASONS.items():
            if any(re.search(pattern, item.nodeid) for pattern in patterns):
                item.add_marker(pytest.mark.skip(reason=f"transformers {transformers.__version__}: {reason}"))
