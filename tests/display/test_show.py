"""`fd.show`, on a tokenizer of bytes, so that each character is a token."""

import io
import math
import re
from functools import partial
from html.parser import HTMLParser

import pytest
import torch
from transformers import AutoTokenizer, ByT5Tokenizer

import fdecode as fd
from tests.support import families, toys
from tests.support.tokenizers import SORTS, tokenizer_of

TOKENIZER = ByT5Tokenizer()
FLAT = toys.flat(384)


@pytest.fixture(autouse=True)
def _a_wide_terminal_without_colours(monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "NO_COLOR", "COLORTERM"):
        monkeypatch.delenv(name, raising=False)


def ids(text):
    return TOKENIZER(text, add_special_tokens=False, split_special_tokens=True).input_ids


def row(prompt, completion="", **options):
    state = fd.init(FLAT, [ids(prompt)], max_new_tokens=999, **options)
    return fd.append(state, [ids(completion)]) if completion else state


def drawn(states, **options):
    """The lines below the legend."""
    return str(fd.show(states, TOKENIZER, **options)).splitlines()[2:]


def with_chances(text, chances, **options):
    state = row("p", record="logprobs", **options)
    for token, chance in zip(ids(text), chances, strict=True):
        logits = torch.full((1, 384), math.log((1 - chance) / 383)).index_fill(1, torch.tensor(token), math.log(chance))
        state = fd.append(fd.with_logits(state, logits), [token])
    return state


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.spans, self.last = set(), set(), [], {}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.last = dict(attributes)
        self.tags.add(tag)
        self.attributes.update(self.last)

    def handle_endtag(self, tag):
        self.last = {}

    def handle_data(self, text):
        if "title" in self.last:
            self.spans.append((text, self.last["class"], self.last["title"]))


def page(states, **options):
    return Page(fd.show(states, TOKENIZER, **options)._repr_html_())


def test_rows_part_where_they_differ_and_end_where_they_end():
    states = [row("a", text) for text in ("cat", "cow", "cats", "cat", "d ")]
    assert drawn(states) == ["⟪a⟫", "├── c", "│   ├── at ⟨0, 3⟩s ⟨2⟩", "│   └── ow ⟨1⟩", "└── d␣ ⟨4⟩"]
    assert str(fd.show(states, TOKENIZER)).startswith("5 rows, 9 distinct tokens")
    assert re.findall(r">(\d) rows<", fd.show(states, TOKENIZER)._repr_html_()) == ["5", "4"]


def test_a_batch_is_drawn_as_its_rows_are_whatever_its_padding():
    states = [row("a", "bc"), row("long", "x"), row("a")]
    assert drawn(fd.concat_rows(states)) == drawn(states) == ["⟪a⟫ ⟨2⟩bc ⟨0⟩", "⟪long⟫x ⟨1⟩"]


def test_rows_have_their_keys_as_names_and_their_ends_and_extras_as_notes():
    ended = fd.with_extras(row("a", "b", eos_token_id=ids("b")), reward=[0.5], vector=torch.ones(1, 3))
    pair = fd.concat_rows([row("a", "c"), row("a", "d")])
    assert drawn({"best": ended, "rest": pair})[1:] == [
        "├── b ⟨best: eos, reward 0.5⟩",
        "├── c ⟨rest/0⟩",
        "└── d ⟨rest/1⟩",
    ]


def test_a_failure_is_noted_a_root_has_not_ended_and_neighbours_are_a_range():
    failed = fd.greedy_step(FLAT, row("a"), process=lambda logits, state: logits * torch.nan)
    assert drawn([failed, fd.with_budget(row("b"), 0)]) == ["⟪a⟫ ⟨0: failed⟩", "⟪b⟫ ⟨1⟩"]
    assert drawn([row(text) for text in "aaaaba"])[0] == "⟪a⟫ ⟨0 to 3, 5⟩"


def test_a_later_turn_hangs_below_the_state_that_it_came_from_in_any_order():
    parent = row("a", "bc")
    child = fd.append(fd.next_turn(parent, [ids("?")], max_new_tokens=9), [ids("d")])
    assert drawn([child, parent]) == ["⟪a⟫bc ⟨1⟩⟪?⟫d ⟨0⟩"]


def test_an_inserted_token_is_not_the_same_as_a_chosen_one():
    inserted = fd.append(fd.insert(row("a", "b"), [ids("c")]), [ids("d")])
    assert drawn([inserted, row("a", "bcd")]) == ["⟪a⟫b", "├── ⟦c⟧d ⟨0⟩", "└── cd ⟨1⟩"]


def test_only_what_is_given_or_common_folds_and_the_page_still_has_it():
    letters = "abcdefghijklmnopqrst"
    states = [row(letters, letters + "1" + letters), row(letters, letters + "2")]
    assert drawn(states, fold=8) == [
        "⟪ab ⋯14 tokens⋯ qrst⟫ab ⋯14 tokens⋯ qrst",
        f"├── 1{letters} ⟨0⟩",
        "└── 2 ⟨1⟩",
    ]
    assert drawn(states, fold=None)[0] == f"⟪{letters}⟫{letters}"
    assert page(states, fold=8).spans == page(states, fold=None).spans


def test_a_deep_tree_goes_on_below():
    states = [row("a", "b" * depth + "c") for depth in range(30)]
    lines = drawn(states)
    assert max(map(len, lines)) < 80 and sum("⟨goes on at #" in line for line in lines) == 2
    assert sorted(map(int, re.findall(r"⟨(\d+)⟩", "".join(lines)))) == list(range(30))


def test_a_character_of_several_tokens_is_whole_and_a_part_of_one_is_shown_by_id():
    whole = row("a", "é")
    assert [text for text, _, title in page(whole).spans if title.count("id ") == 2] == ["é"]
    assert drawn(fd.rewind(whole, 1)) == [f"⟪a⟫⟨id {ids('é')[0]}⟩ ⟨0⟩"]


@pytest.mark.parametrize("sort", SORTS)
def test_the_tokens_join_to_the_text_and_one_that_the_tokenizer_lacks_is_shown_by_id(sort):
    tokenizer = tokenizer_of(sort)
    tokens, unknown = tokenizer.encode("the café is blue", add_special_tokens=False), len(tokenizer)
    state = fd.append(fd.init(toys.flat(unknown + 1), [[unknown]], max_new_tokens=99), [[unknown, *tokens]])
    spans = Page(fd.show(state, tokenizer)._repr_html_()).spans[:-1]
    assert "".join(text for text, _, _ in spans) == f"⟨id {unknown}⟩" * 2 + tokenizer.decode(tokens)


def test_tokens_are_shaded_by_probability_and_hovering_gives_it():
    state = with_chances("wxyz", [0.9, 0.3, 0.05, 0.004])
    tokens = page(state).spans[1:5]
    assert [shade for _, shade, _ in tokens] == ["fd-0", "fd-1", "fd-2", "fd-3"]
    assert tokens[1][2] == f"id {ids('x')[0]}, new\nlog-probability: -1.2 (30%)"
    assert drawn(state) == ["⟪p⟫wxyz† ⟨0⟩"] and "probability: † under 1%" in str(fd.show(state, TOKENIZER))
    assert {shade for _, shade, _ in page(state, color=None).spans[1:5]} == {"fd-0"}


def test_tokens_are_shaded_by_a_track_and_hovering_gives_the_likeliest():
    track = {"place": lambda logits, state: 3 - state.new_length, "top": fd.top_logprobs(1)}
    tokens = page(with_chances("wxyz", [0.9] * 4, track=track), color="place").spans[1:5]
    assert [shade for _, shade, _ in tokens] == ["fd-3", "fd-2", "fd-1", "fd-0"]
    assert tokens[0][2].endswith("place: 3\n  90%  'w'")


def test_a_token_without_a_number_is_marked_and_close_bounds_are_told_apart():
    values = torch.tensor([1000.0, torch.nan, 1000.4])
    state = with_chances("xyz", [0.9] * 3, track={"v": lambda logits, state: values[state.new_length]})
    assert drawn(state, color="v") == ["⟪p⟫xy‡z† ⟨0⟩"]
    assert "v: † 1000.3 to 1000.4 ‡ no finite value" in str(fd.show(state, TOKENIZER, color="v"))
    assert drawn(fd.append(state, [ids("!")])) == ["⟪p⟫xyz!‡ ⟨0⟩"]


def test_ordinary_text_is_left_as_it_is():
    text = "a\xa0! می\u200cخور 👨\u200d👩\u3000好"
    assert drawn(row("p", text)) == [f"⟪p⟫{text} ⟨0⟩"]


def test_a_stdout_without_unicode_can_print_it(monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert drawn([row("a", "é"), row("a", "b好 ")]) == ["{a}", "+-- é <0>", "`-- b\\u597d_ <1>"]


@pytest.mark.real
def test_a_space_and_a_part_of_a_character_are_both_shown():
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    first = tokenizer.encode(" 😀")[0]
    state = fd.init(fd.Model(lambda *_: None, vocab_size=len(tokenizer)), [[first]], max_new_tokens=1)
    assert f"⟪ ⟨id {first}⟩⟫" in str(fd.show(state, tokenizer))


def test_a_terminal_has_colours_if_it_takes_them(monkeypatch):
    tree = fd.show(with_chances("z", [0.004]), TOKENIZER)
    assert "\x1b" not in str(tree)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    assert re.search(r"\x1b\[[\d;]+mz\x1b", str(tree)) and "†" not in str(tree)
    monkeypatch.setenv("NO_COLOR", "1")
    assert "z†" in str(tree)


def test_text_stays_text(tmp_path):
    text = '"><script>x</script>\x1b[2J\u202e[red]:smile:⟨1⟩\r\n'
    track = {text: lambda logits, state: logits[:, 0]}
    state = fd.with_extras(fd.insert(row(text, text, track=track), [ids(text)]), **{text: [1]})
    tree = fd.show({text: state}, TOKENIZER, color=text, fold=None)
    spelled = '"><script>x</script>\\x1b[2J\\u202e[red]:smile:\\u27e81\\u27e9\\r↵'
    assert str(tree).replace("\n", "").isprintable()
    assert f"⟪{spelled}⟫{spelled}⟦{spelled}⟧" in str(tree).replace("‡", "")

    tree.save(tmp_path / "tree.html")
    saved = Page((tmp_path / "tree.html").read_text(encoding="utf-8"))
    assert saved.tags == {"html", "meta", "title", "style", "div", "span"}
    assert saved.attributes == {"lang", "charset", "name", "content", "http-equiv", "class", "title"}
    assert "".join(text for text, _, _ in saved.spans).startswith(spelled * 3)


def test_a_search_is_drawn_by_its_state():
    beams = fd.run(partial(fd.beam_step, FLAT), fd.beam_init(fd.with_budget(row("a"), 2), 2, num_return_sequences=2))
    assert drawn(beams) == drawn(beams.state) and len(drawn(beams)) == 3
    under_way = fd.beam_step(FLAT, fd.beam_init(row("a"), 2))
    assert drawn(under_way) == drawn(under_way.live) and len(drawn(under_way)) == 3
    output = fd.generate(families.family("llama").model, [ids("!")], max_new_tokens=1, return_dict_in_generate=True)
    assert drawn(output) == drawn(output.state)


def test_embeddings_and_an_encoders_tokens_are_part_of_the_prompt():
    llama = families.family("llama")
    embeds = llama.module.get_input_embeddings().weight[None, :2]
    assert drawn(fd.init(llama.model, inputs_embeds=embeds, max_new_tokens=1))[0].count("⟨embedding⟩") == 2
    sources = fd.init(families.family("t5").model, [ids("!!"), ids("!")], max_new_tokens=1)
    assert [line.count("!") for line in drawn(sources)] == [2, 1]


def test_no_rows_are_drawn_as_none():
    assert str(fd.show([], TOKENIZER)).startswith("0 rows")
    assert str(fd.show(fd.select_rows(row("a"), []), TOKENIZER)).startswith("0 rows")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fd.show([[1, 2]], TOKENIZER), "`states` must be a state.* its item 0 is"),
        (lambda: fd.show("", TOKENIZER), "`states` must be a state"),
        (lambda: fd.show(row("a"), None), "tokenizer"),
        (lambda: fd.show(row("a"), TOKENIZER, fold=0), "fold"),
        (lambda: fd.show(row("a", track={"e": fd.entropy}), TOKENIZER, color="f"), r"have \['e'\]"),
        (lambda: fd.show(row("a"), TOKENIZER).save("tree.png"), r"\.html"),
        (lambda: fd.show(row("a"), TOKENIZER).save("no/such/tree.html"), "Cannot write"),
        (lambda: fd.show(fd.init(FLAT, [[5] * 200_001], max_new_tokens=1), TOKENIZER), "at most 200,000"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(fd.DecodeError, match=message):
        call()
