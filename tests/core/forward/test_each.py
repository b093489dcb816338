"""`forward_each`. The walk of law 2 runs it on every family, too."""

import torch

import fdecode as fd
from tests.support.toys import counter


def test_a_live_row_has_its_logits_although_its_next_token_is_bad():
    model = counter()
    state = fd.forward(model, fd.append(fd.init(model, [[1], [1]], max_new_tokens=5), [[3, 4], [5, 6]]))
    before, after = fd.forward_each(model, fd.rewind(state, 1), [[-1], [8]])
    assert before.logits.argmax(-1).tolist() == [4, 6]
    assert after.finish_reason.tolist() == [fd.Finish.FAILED, fd.Finish.NONE]


def test_a_stop_ends_a_row_on_the_way():
    state = fd.init(counter(), [[1], [1]], max_new_tokens=5, stop=fd.stop_sequences([[3]]))
    assert fd.completions(fd.forward_each(counter(), state, [[2, 3, 4], [4, 5, 6]])[-1]) == [[2, 3], [4, 5, 6]]


def test_a_row_has_its_true_logits_up_to_its_end_and_then_none():
    state = fd.init(counter(), [[1], [1]], max_new_tokens=[5, 3], eos_token_id=3)
    logits = torch.stack([each.logits for each in fd.forward_each(counter(), state, [[2, 3, 4], [4, 5, 6]])], dim=1)
    assert logits[0, :3].argmax(-1).tolist() == [2, 3, 4] and logits[0, 3].isnan().all()
    assert logits[1].argmax(-1).tolist() == [2, 5, 6, 7]
