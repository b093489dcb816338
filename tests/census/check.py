"""Compare one family's ragged batches, forks, rewinds, joins and drafts with an uncached pass over each row alone."""

import contextlib
import io
import traceback
import warnings
from dataclasses import dataclass
from typing import NamedTuple
from unittest import mock

import torch
import transformers as hf

import fdecode as fd
from fdecode.tuning.layers import linear
from tests.census import layouts, tiny
from tests.support.families import BOS, WORDS
from tests.support.media import MediaFamily, Row
from tests.support.spies import hooked_on, tokens_run

SHARED, RIGHT, REFUSED, UNBUILT = "right, and shared in full", "right", "refused", "not buildable"
WRONG, CRASHED = "silently wrong", "crashed"
_LENGTHS = (3, 9, 6)  # on both sides of the window
_ITEMS = ([(1, 2), (2,), ()], [(1,), (1,), (1,)])  # the sizes of each row's media. Some families take just one.
_TOLERANCE = 2e-3  # of the logits' spread


class Verdict(NamedTuple):
    kind: str
    reason: str = ""
    with_media: bool = False
    is_fast: bool = False


@dataclass(frozen=True)
class Subject:
    module: torch.nn.Module
    sources: list  # each row's inputs to the encoder, if there is one

    @torch.no_grad()
    def oracle(self, row, ids):
        inputs = self.sources[row] | {"decoder_input_ids" if self.sources[row] else "input_ids": torch.tensor([ids])}
        return self.module(**inputs, **self.types(1, len(ids)), use_cache=False).logits[0, -1]

    def types(self, *shape):
        """PaliGemma's tokens would otherwise all be its prefix, and see each other."""
        is_prefixed = self.module.config.model_type == "paligemma"
        return {"token_type_ids": torch.ones(shape, dtype=torch.long)} if is_prefixed else {}

    def start(self, model, prompts):
        inputs = {name: [each[name][0] for each in self.sources] for name in self.sources[0]}
        inputs = {name: rows if name == "input_ids" else torch.stack(rows) for name, rows in inputs.items()}
        inputs["decoder_input_ids" if inputs else "input_ids"] = prompts
        inputs |= self.types(len(prompts), max(map(len, prompts)))
        return _start(model, inputs)


@dataclass(frozen=True)
class MediaSubject:
    """Rows that bring prompts of their own, with images or sounds in them."""

    family: MediaFamily
    rows: list

    def oracle(self, row, ids):
        return self.family.oracle(self.rows[row], ids[len(self.rows[row].prompt) :])

    def start(self, model, _):
        return _start(model, self.family.batch(self.rows))


def _start(model, inputs):
    return fd.with_extras(
        fd.init(model, **inputs, max_new_tokens=20, eos_token_id=[], seed=0), row=range(len(_LENGTHS))
    )


def _check(subject, state, what):
    rows = zip(state.extras["row"].tolist(), state.ids, state.mask, state.logits, strict=True)
    for row, ids, mask, logits in rows:
        assert (gap := _gap(logits, subject.oracle(row, ids[mask].tolist()))) < _TOLERANCE, f"{what}: off by {gap:.2g}"
    return state


def quiet():
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    torch.set_num_threads(1)


def verdict(name):
    small_layers_too = mock.patch.object(linear, "SMALLEST", 0)
    with (
        warnings.catch_warnings(),
        torch.random.fork_rng(),
        contextlib.redirect_stdout(io.StringIO()),
        small_layers_too,
    ):
        warnings.simplefilter("ignore")
        module, text, media, reason = _subjects(name)
        try:
            model = module and fd.wrap(module)
            if not text and not media:
                return Verdict(UNBUILT, reason)
            snapshot = fd.optimize(model)
            for subject in filter(None, (text, media)):
                _compare(subject, model)
                _compare(subject, snapshot)
                _compare_embedded(subject, model)
                with hooked_on(module):
                    _compare(subject, model)
            explanation = fd.explain(snapshot)
            if text and _runs_nothing_twice(text, model):
                return Verdict(SHARED, " ".join(explanation.reasons), media is not None, explanation.fast)
            return Verdict(RIGHT, _why_not_shared(model, text), media is not None, explanation.fast)
        except fd.DecodeError as error:
            return Verdict(REFUSED, str(error))
        except Exception as error:
            is_ours = isinstance(error, AssertionError) and ": off by" in str(error)
            return Verdict(WRONG, str(error)) if is_ours else Verdict(CRASHED, _described(error))


def _subjects(name):
    """The first build whose own uncached pass runs, with its rows of text and of media. Failing that, the reason."""
    module, reasons = None, []
    for changes in tiny.VARIANTS:
        try:
            module = _sensitive(tiny.build(name, changes))
        except Exception as error:
            reasons.append(_described(error))
            continue
        if missing := tiny.missing_layers(module):
            reasons.append(f"it lacks {sorted(missing)}")
            continue
        text = _first(_if_telling, (Subject(module, sources) for sources in _sources(module)), reasons)
        families = () if module.config.is_encoder_decoder else layouts.families(module)
        media = _first(_if_seen, ((family, sizes) for family in families for sizes in _ITEMS), reasons)
        if text or media:
            return module, text, media, ""
    return module, None, None, reasons[0]


def _first(accept, candidates, reasons):
    for candidate in candidates:
        try:
            return accept(candidate)
        except Exception as error:
            reasons.append(_described(error))
    return None


def _if_seen(candidate):
    """The logits must follow from the media, and the model itself must take the batch."""
    family, sizes = candidate
    subject = MediaSubject(family, family.rows(*sizes))
    first, again, *_ = map(family.oracle, [subject.rows[0], *subject.rows])
    other = family.oracle(Row(subject.rows[0].prompt, family.row(*sizes[0]).inputs))
    if not _gap(again, first) < _TOLERANCE / 10 or not _gap(other, first) > 2 * _TOLERANCE:
        raise ValueError("its logits are random, not finite, or the same for any media")
    with torch.no_grad():
        family.module(**family.batch(subject.rows), use_cache=False)
    return subject


def _if_telling(subject):
    """A comparison proves nothing unless the logits follow from the tokens, and depend on the earlier ones."""
    first, again, other = (subject.oracle(1, [BOS, token, 7, 8, 9, 10, 11]) for token in (5, 5, 6))
    if not _gap(again, first) < _TOLERANCE / 10 or not _gap(other, first) > 2 * _TOLERANCE:
        raise ValueError("its logits are random, not finite, or the same for any context")
    if not subject.sources[0]:  # sizes that do not go together may show only with padding and a cache
        ids = torch.tensor([[5, 6, 7], [8, 9, 10]])
        options = {"max_new_tokens": 2, "use_cache": subject.module.config.model_type != "blt"}  # its own is broken
        hf.GenerationMixin.generate(subject.module, ids, attention_mask=(ids > 5).long(), **options)
    return subject


def _sensitive(module):
    """Default weights are so small, and some gates so closed, that the output hardly depends on the context."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if parameter.ndim > 1 and "A_log" not in name and parameter.is_floating_point():
                parameter.normal_(std=1.2 * max(16, parameter[0].numel() if parameter.ndim != 3 else 64) ** -0.5)
            elif parameter.is_floating_point():
                parameter.add_(0.1 * torch.randn_like(parameter))
    return module.eval()


def _sources(module):
    """Inputs that its encoder may take, for each row."""
    if not module.config.is_encoder_decoder:
        return [[{}] * len(_LENGTHS)]
    name = module.get_encoder().main_input_name if module.main_input_name == "inputs" else module.main_input_name
    if name == "input_ids":
        return [[{"input_ids": torch.tensor([_words(12 - length)])} for length in _LENGTHS]]
    return [[{name: torch.randn(1, *shape).abs()} for _ in _LENGTHS] for shape in tiny.media_shapes()]


def _words(*shape):
    return torch.randint(WORDS.start, WORDS.stop, shape).tolist()


def _compare(subject, model):
    def check(state, what):
        return _check(subject, fd.forward(model, state), what)

    start = subject.start(model, [[BOS, *_words(length - 1)] for length in _LENGTHS])
    state = check(start, "a ragged batch")
    for _ in range(3):
        state = check(fd.append(state, _words(3)), "a decode step")
    forks = check(fd.append(fd.select_rows(state, [2, 0, 0]), _words(3)), "a fork")
    check(fd.append(forks, _words(3)), "a step after a fork")
    rewound = check(fd.rewind(state, [2, 0, 1]), "a rewind")
    check(fd.append(fd.concat_rows([rewound, forks]), _words(6)), "a join")
    alone = check(fd.select_rows(start, [0]), "one row")
    for rows in (state, alone):
        drafts = fd.forward_each(model, rows, _words(rows.batch_size, 3))
        for each in drafts:
            _check(subject, each, "a draft")
        rows = fd.append(drafts[1], _words(rows.batch_size))
        for _ in range(3):
            rows = fd.append(check(rows, "a step after a draft"), _words(rows.batch_size))


def _compare_embedded(subject, model):
    """Tokens that are given their own embeddings change nothing, unless the model refuses them."""
    if model.parts.embed is None:
        return
    state = fd.forward(model, subject.start(model, [[BOS, *_words(length - 1)] for length in _LENGTHS]))
    tokens = torch.tensor(_words(3, 1))
    soft = fd.append(state, tokens, embeds=model.parts.embed(tokens).detach())
    try:
        _check(subject, fd.forward(model, soft), "embedded tokens")
        _check(subject, fd.forward(model, fd.without_cache(fd.append(soft, _words(3)))), "embedded tokens among others")
    except fd.DecodeError as error:
        if "embeds" not in str(error):
            raise


def _runs_nothing_twice(subject, model):
    if subject.sources[0] or not isinstance(model.parts.embed, torch.nn.Module):
        return False
    state = subject.start(model, [[5, 6, 7], [5, 6, 8, 9], [10]])
    with tokens_run(subject.module) as counts:
        state = fd.append(fd.forward(model, state), [[3, 4]] * 3)
        fd.forward(model, fd.rewind(fd.forward(model, state), 1))
    return counts == [6, 6, 3]


def _why_not_shared(model, text):
    """For a decoder-only class."""
    if model.is_encoder_decoder:
        return ""
    explanation = fd.explain(model)
    if not explanation.packed:
        return explanation.reasons[0]
    return "It is packed, but embeds some tokens twice." if text else "It is packed, but was compared only with media."


def _gap(logits, expected):
    """A model may ban some ids, with the lowest float."""
    usable = expected > -1e4
    return float((logits - expected)[usable].abs().max() / expected[usable].std())


def _described(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {frame.name}, line {frame.lineno}: {' '.join(str(error).split()):.160}"
