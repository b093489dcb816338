"""A tiny model with two LoRA adapters, "default" and "other"."""

from functools import partial

import peft

from tests.support.families import build, sensitive


def adapted(name="llama", **options):
    kind, targets = ("SEQ_2_SEQ_LM", ["q", "v"]) if name == "t5" else ("CAUSAL_LM", ["q_proj", "v_proj"])
    config = partial(peft.LoraConfig, task_type=kind, target_modules=targets, **options)
    module = peft.get_peft_model(build(name).module, config())
    module.add_adapter("other", config())
    return sensitive(module)
