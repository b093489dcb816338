"""Every loop that the laws must hold for: a function from a model and a state to the state of the results."""

from functools import partial

import fdecode as fd

_WARM = fd.chain(
    fd.repetition_penalty(1.5), fd.no_repeat_ngram_size(2), fd.xtc(), fd.temperature(2.0), fd.top_k(20), fd.top_p(0.95)
)


def greedy(model, state):
    return fd.run(partial(fd.greedy_step, model), state)


def sampled(model, state):
    return fd.run(partial(fd.sample_step, model, process=_WARM), state)


LOOPS = {"greedy": greedy, "sampled": sampled}
