"""Find how a template writes tool calls, by rendering some."""

import re
from collections.abc import Iterator

from fdecode.chat.calls import ARGUMENTS, Calls, Pairs, Path
from fdecode.chat.literals import JSON
from fdecode.chat.messages import Json
from fdecode.chat.probes import ID, KEY, NAME, VALUE, Probes, calling

_NUMBER = 31415926
AWKWARD = 'it\'s "a" <b> & \\n,\né'  # a string that needs whatever escapes a template has


def find_calls(probes: Probes, start: str) -> Calls | None:
    """`start` is what precedes the calls, after a user's text."""
    one, two = (_turn(probes, start, *[{KEY: VALUE}] * count) for count in (1, 2))
    if not re.search(f"{NAME}.*{VALUE}|{VALUE}.*{NAME}", one, re.DOTALL):
        return None
    if (found := _object_around(one, 0)) is None:
        return _with_pairs(probes, start)
    whole, first, last = found
    paths = dict(_paths(whole))
    is_whole_call = "name" in paths and "arguments" in paths
    if not is_whole_call and (whole != {KEY: VALUE} or NAME not in one[:first]):
        return None

    def body_at(text: str, first: int) -> int:
        return first if is_whole_call else text.rindex(NAME, 0, first)

    second = _object_around(two, last)
    between = None if second is None else two[last : body_at(two, second[1])]
    body = re.sub(rf'\{{\s*"{KEY}"\s*:\s*"{VALUE}"\s*\}}', ARGUMENTS, one[body_at(one, first) : last])
    return Calls(one[: body_at(one, first)], body, between, one[last:], paths=paths if is_whole_call else None)


def _turn(probes: Probes, start: str, *calls: Json) -> str:
    return probes.after_question(calling(*calls)).removeprefix(start).removesuffix(probes.end_of_calls)


def _object_around(text: str, after: int) -> tuple[object, int, int] | None:
    """The first JSON object that holds a probe's value, and its span."""
    for brace in re.compile(r"\{").finditer(text, after):
        try:
            value, end = JSON.raw_decode(text, brace.start())
        except ValueError:
            continue
        if VALUE in text[brace.start() : end]:
            return value, brace.start(), end
    return None


def _paths(value: object, path: Path = ()) -> Iterator[tuple[str, Path]]:
    for part, probe in (("name", NAME), ("arguments", {KEY: VALUE}), ("id", ID)):
        if value == probe and path:
            yield part, path
    for name, inner in value.items() if isinstance(value, dict) else ():
        yield from _paths(inner, (*path, name))


def _with_pairs(probes: Probes, start: str) -> Calls | None:
    def turn(*calls: Json) -> str:
        return _turn(probes, start, *calls)

    mixed = turn({f"{KEY}1": VALUE, f"{KEY}2": _NUMBER, f"{KEY}3": True})
    found = re.match(f"(.*){NAME}(.*){KEY}1(.*){VALUE}(.*){KEY}2(.*){_NUMBER}(.*){KEY}3", mixed, re.DOTALL)
    if found is None or not found[4].endswith(found[6]):
        return None
    opening, first, to_string, after_string, to_value, following = found.groups()
    after_string, close = after_string.removesuffix(following), turn({KEY: _NUMBER}).partition(str(_NUMBER))[2]
    again = re.search(f"{_NUMBER}(.*){NAME}", turn({KEY: _NUMBER}, {KEY: VALUE}), re.DOTALL)
    last = close if again is None else probes.common_start(close, again[1])
    close = close.removeprefix(last)

    plain, awkward = turn({KEY: VALUE}).partition(VALUE), turn({KEY: AWKWARD})
    before, is_raw, after = awkward.removeprefix(plain[0]).removesuffix(plain[2]).partition(AWKWARD)
    quote = after_string if probes.marker.fullmatch(after_string) and to_string == to_value + after_string else None
    unsorted = turn({f"{KEY}2": _NUMBER, f"{KEY}1": _NUMBER})
    pairs = Pairs(
        first,
        to_value,
        following,
        last,
        empty=turn({}).rpartition(NAME)[2].removesuffix(close),
        to_string=to_string,
        after_string=after_string,
        is_raw=bool(is_raw) and quote is None,
        quote=quote,
        wrapper=(before, after) if is_raw and before and after else None,
        is_sorted=unsorted.find(f"{KEY}1") < unsorted.find(f"{KEY}2"),
        true="True" if "True" in mixed[found.end() :] else "true",
    )
    return Calls(opening, NAME, again and again[1].removeprefix(last), close, pairs)
