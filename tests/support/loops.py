"""Every loop that the laws must hold for: a function from a model and a state to the state of the results."""

import asyncio
from functools import partial

import fdecode as fd

_WARM = fd.chain(
    fd.repetition_penalty(1.5), fd.no_repeat_ngram_size(2), fd.xtc(), fd.temperature(2.0), fd.top_k(20), fd.top_p(0.95)
)


def greedy(model, state):
    return fd.run(partial(fd.greedy_step, model), state)


def sampled(model, state):
    return fd.run(partial(fd.sample_step, model, process=_WARM), state)


def searched(begin, **settings):
    def loop(model, state):
        beams = begin(state, num_return_sequences=2, **settings)
        return fd.run(partial(fd.beam_step, model, process=fd.repetition_penalty(1.2)), beams).state

    return loop


def contrastive(model, state):
    return fd.run(partial(fd.contrastive_step, model), fd.contrastive_init(state, top_k=3)).state


def assisted(model, state):
    start = fd.assisted_init(state, fd.prompt_lookup(), adaptive=False)
    return fd.run(partial(fd.assisted_step, model, process=_WARM, do_sample=True), start).state


LOOPS = {
    "greedy": greedy,
    "sampled": sampled,
    "beams": searched(fd.beam_init, num_beams=3),
    "sampled beams": searched(fd.beam_sample_init, num_beams=2),
    "groups": searched(fd.group_beam_init, num_beams=4, num_beam_groups=2, diversity_penalty=1.0),
    "constrained": searched(fd.constrained_beam_init, num_beams=3, force_words_ids=[[[7, 8], [9]]]),
    "contrastive": contrastive,
    "assisted": assisted,
}


def serves(loop, family):
    """Contrastive search needs hidden states, which only transformers' models give."""
    return loop != "contrastive" or "output_hidden_states" in family.model.signature


def run_together(model, states, steps=None, **options):
    """What an engine gives or raises for requests that are all sent at once, greedy by default, and its stats."""

    async def main():
        async with fd.Engine(model, **options) as engine:
            runs = map(engine.run, steps or [partial(fd.greedy_step, model)] * len(states), states)
            return await asyncio.gather(*runs, return_exceptions=True), engine.stats

    return asyncio.run(main())
