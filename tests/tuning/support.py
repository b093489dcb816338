import fdecode as fd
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
