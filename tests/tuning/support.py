import warnings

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


def in_float32(name, builder=None):
    tiny = build(name, builder=builder)
    tiny.module.float()
    return tiny


def with_fast_step(model):
    """Its snapshot. It is an error if that has no fast step."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The model (has no fast step|is optimized but)")
        return fd.optimize(model, compile=True)
