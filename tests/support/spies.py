"""Count what a model is asked to do, which guards speed without a clock."""

import contextlib


@contextlib.contextmanager
def calls_to(module):
    """The keyword arguments of each call (with the positional ones under their indices)."""
    calls = []
    handle = module.register_forward_pre_hook(
        lambda _, args, kwargs: calls.append({**dict(enumerate(args)), **kwargs}), with_kwargs=True
    )
    try:
        yield calls
    finally:
        handle.remove()


def fed(calls):
    """How many columns each call ran."""
    names = ("decoder_input_ids", "input_ids", "inputs_embeds", 0)
    return [next(call[name] for name in names if call.get(name) is not None).shape[1] for call in calls]
