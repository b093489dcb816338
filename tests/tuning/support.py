import torch

import fdecode as fd
from tests.support.families import build
from tests.support.loops import LOOPS, serves


def assert_loops_agree(tiny, model, lengths=(2, 6, 4)):
    """Every loop gives a padded batch the tokens that the untuned model gives it, and so obeys the same laws."""
    inputs = tiny.batch(tiny.rows(lengths))
    for name in (name for name in LOOPS if serves(name, tiny)):
        ours, expected = (
            fd.completions(LOOPS[name](each, fd.init(each, **inputs, max_new_tokens=5, seed=0)))
            for each in (model, tiny.model)
        )
        assert ours == expected, name


def assert_serves_bfloat16(optimize):
    tiny = build("llama")
    (row,) = tiny.rows([6])
    expected = tiny.oracle(row, [3])
    model = optimize(fd.wrap(tiny.module.bfloat16()))
    state = fd.forward(model, fd.append(fd.forward(model, fd.init(model, [row.prompt], max_new_tokens=2)), [3]))
    torch.testing.assert_close(state.logits[0].double(), expected, atol=0.15, rtol=0)
