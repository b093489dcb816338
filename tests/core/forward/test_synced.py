"""Ranks that finish at different steps, under a sharded model."""

import pytest

import fdecode as fd
from tests.support import families, toys
from tests.torchrun import torchrun

_LOOPS = "greedy", "by default", "beams", "lookup", "sharded draft", "llama", "whisper"
CASES = {
    "decoding": (*_LOOPS, "forks", "tensor parallel", "mistakes"),
    "training": ("gathered once", "trained", "mixed precision", "no block"),
}


@pytest.mark.parametrize("job", CASES)
@pytest.mark.rotates(1)
def test_two_ranks_with_a_sharded_model_give_the_tokens_of_one_process(job, tmp_path):
    two_heads = families.causal("llama", **families.LLAMA | {"num_key_value_heads": 2})
    families.build("llama", builder=two_heads).module.float().save_pretrained(tmp_path)
    done = torchrun("tests.core.forward.sharded_ranks", tmp_path, job)
    assert done.returncode == 0, done.stdout + done.stderr
    for case in CASES[job]:
        assert f"<0 {case}>" in done.stdout and f"<1 {case}>" in done.stdout


def test_one_process_needs_no_group():
    model = toys.counter()
    with fd.synced([model, model]) as models:
        assert models == [model, model]
    assert fd.generate(model, [[1]], max_new_tokens=2, synced_gpus=True).tolist() == [[1, 2, 3]]
    with pytest.raises(fd.DecodeError, match="Model"):
        fd.synced(toys.Recurrent(4))
