"""What each of two ranks runs under `accelerate launch`, for test_integrations.py."""

import os

import torch

import fdecode as fd

if __name__ == "__main__":
    from examples import trl_rollout  # pytest imports this file too, perhaps without TRL

    trainer = trl_rollout.main(steps=2)
    accelerator, model = trainer.accelerator, trainer.rollout_func.model
    assert (accelerator.num_processes, accelerator.mixed_precision) == (2, "bf16")
    assert fd.explain(model).fast and "bfloat16" in fd.explain(model).precision
    output = trainer.rollout_func(["One and"], trainer)
    first, new = output["prompt_ids"][0], output["completion_ids"][0]
    with torch.no_grad():
        logits = trainer.model(torch.tensor([first + new])).logits[0, len(first) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(new)), new]
    torch.testing.assert_close(torch.tensor(output["logprobs"][0]), expected, atol=0.4, rtol=0)
    weights, tokens = (
        accelerator.gather(each[None]) for each in (trainer.model.model.norm.weight, torch.tensor(sum(new)))
    )
    assert torch.equal(*weights) and tokens[0] != tokens[1]
    print(f"<{accelerator.process_index} done>", flush=True)
    accelerator.wait_for_everyone()
    os._exit(0)  # gloo's threads sometimes abort the interpreter as it shuts down
