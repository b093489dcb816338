import re
from functools import partial

import pytest
import torch

import fdecode as fd
from tests.support import toys

MODEL = toys.counter()
START = fd.init(MODEL, [[0], [5]], max_new_tokens=[3, 1])


def test_the_bar_counts_rows_and_steps_and_changes_nothing(capsys):
    plain = fd.run(partial(fd.greedy_step, MODEL), START)
    assert capsys.readouterr().err == ""
    assert fd.completions(fd.run(partial(fd.greedy_step, MODEL), START, progress=True)) == fd.completions(plain)
    out, err = capsys.readouterr()
    assert out == "" and "0/2 rows" in err and re.search(r"2/2 rows .* step 3, [\d,.]+ tokens/s", err)


def test_the_bar_takes_a_search(capsys):
    fd.run(partial(fd.beam_step, MODEL), fd.beam_init(START, 2), progress=True)
    assert "2/2 rows" in capsys.readouterr().err


def test_the_bar_is_up_to_date_when_a_row_has_failed(capsys):
    step = partial(fd.greedy_step, MODEL, process=lambda logits, state: logits * torch.tensor([[torch.nan], [1]]))
    with pytest.raises(fd.DecodeError, match="failed in row 0"):
        fd.run(step, START, progress=True)
    assert "2/2 rows" in capsys.readouterr().err
