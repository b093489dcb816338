"""A tokenizer's control tokens, and how a user's text that spells one stays text."""

import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fdecode.core.public import DecodeError
from fdecode.text.tokenizer import FastTokenizer

# While it is rendered, a control token in a user's text has these before, inside and after it, so that the template
# does not act on it. No filter of a template changes digits.
_OPEN, _INSIDE, _CLOSE = (f"{secrets.randbelow(10**20):020}" for _ in range(3))
_ROLE = re.compile(r"<\|(system|developer|user|assistant|tool)\|>")  # some templates build these from a role's name


class Controls:
    """The special tokens, and the other added ones that a template with this `source` writes."""

    def __init__(self, tokenizer: FastTokenizer, source: str) -> None:
        from fdecode.hf.chat import text_marks

        added, listed = tokenizer.added_tokens_decoder, getattr(tokenizer, "chat_control_tokens", None) or ()
        self.special = {token.content for token in added.values() if token.special}
        self.names: dict[int, str] = {
            at: name
            for at, token in added.items()
            if (name := token.content) in self.special
            or name in listed
            or _ROLE.fullmatch(name)
            or (name in source and not name.isspace())
        }
        self.pattern, self.starts = any_of(self.names.values()), any_of({name[0] for name in self.names.values()})
        names = set(self.names.values()) - {tokenizer.bos_token, tokenizer.eos_token}
        closing = {name for name in names if name.startswith("</") and name.replace("/", "", 1) in names}
        self.paired = closing | {name.replace("/", "", 1) for name in closing}  # as `<think>` and `</think>` are
        self.marks = text_marks()
        self.marked = re.compile("(?!)" if self.marks is None else "{0}[^{0}{1}]*{1}|[{0}{1}]".format(*self.marks))

    def hidden(self, text: str, *, but: Iterable[str] = (), wholly: bool = False) -> str:
        """A user's text for the template. If it is hidden `wholly`, not even a part of it can begin a control token."""
        for mark in self.marks or ():
            text = text.replace(mark, "")
        kept = set(but)

        def hide(found: re.Match[str]) -> str:
            name = found[0]
            if name in kept:
                return name
            return name + _INSIDE if len(name) == 1 and wholly else _OPEN + name[0] + _INSIDE + name[1:] + _CLOSE

        return re.sub(self.pattern.pattern + (f"|{self.starts.pattern}" if wholly else ""), hide, text)

    def count(self, rendered: str) -> int:
        """How many real control tokens there are in the template's output."""
        return len(self.pattern.findall(rendered))

    def with_marks(self, rendered: str) -> str:
        """What was hidden comes to stand between transformers' marks, by which that encodes it as text."""
        text = rendered.replace(_INSIDE, "")
        if self.marks is not None:
            return text.replace(_OPEN, self.marks[0]).replace(_CLOSE, self.marks[1])
        if _OPEN in text or _CLOSE in text:
            token = text.partition(_OPEN)[2].partition(_CLOSE)[0]
            raise DecodeError(
                f"A message spells the control token {token!r:.60}. To keep that as text, fdecode needs transformers "
                "5.20 or later."
            )
        return text


def unhidden(text: str) -> str:
    return re.sub(f"{_OPEN}|{_INSIDE}|{_CLOSE}", "", text)


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    """JSON with each string changed, the keys too. Anything else in it, such as an image, stays."""
    if isinstance(value, Mapping):
        return {map_texts(change, name): map_texts(change, each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(change, each) for each in value]
    return change(value) if isinstance(value, str) else value


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern for any of the texts, which prefers the longest."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
