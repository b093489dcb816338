"""Write the rules of a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Collection, Iterable, Mapping

from fdecode.chat.controls import any_of
from fdecode.chat.messages import Json
from fdecode.chat.probes import ID
from fdecode.processors.grammars.builders import JSON_LAYOUT, asks_for_leniency
from fdecode.text.vocabulary import Vocabulary

ANYTHING = "/(?s:.*)/"


class Lark:
    """Its methods give expressions, and add whatever rules those need."""

    def __init__(
        self, vocabulary: Vocabulary, controls: Mapping[int, str], silent: Collection[str], *, lenient: bool
    ) -> None:
        named = {at: name for at, name in controls.items() if at in vocabulary.special or at in vocabulary.aliases}
        self.tokens = {name: f"<[{vocabulary.aliases.get(at, at)}]>" for at, name in named.items()}
        self.token, self.lenient = any_of(self.tokens), lenient
        self.silent = [at for at, name in named.items() if name in silent and at in vocabulary.special]
        self.rules: dict[str, str] = {}

    def source(self, start: str) -> str:
        return "\n".join(f"{name}: {body}" for name, body in ({"start": start} | self.rules).items())

    def rule(self, body: str, name: str = "", attribute: str = "") -> str:
        name = name or f"rule{len(self.rules)}"
        self.rules[name + attribute] = body
        return name

    def text(self, text: str) -> str:
        """In pieces, since the lexer never takes back a long one that it has begun. JSON's stay as JSON has them."""
        pieces = re.findall(rf'{self.token.pattern}|{ID}|"(?!{ID})[\w.-]*"|[:,] |.', text, re.DOTALL)
        own = self.tokens | {ID: f"/[A-Za-z0-9]{{{len(ID)}}}/"}
        return " ".join(own.get(piece) or quoted(piece) for piece in pieces)

    def free(self, without: str = "", within: str = ANYTHING) -> str:
        """Any text that fits `within` and lacks the marker, or none."""
        spelled = without and not self.token.search(without)
        body = f"{within} & ~({ANYTHING} {quoted(without)} {ANYTHING})" if spelled else within
        return self.rule(body, f"TEXT{len(self.rules)}")

    def until(self, marker: str, within: str = ANYTHING) -> str:
        """Any text that fits `within`, then the marker."""
        if (token := self.token.search(marker)) is None:
            body = f"{self.free(marker.strip(), within)} {quoted(marker)}"
            return self.rule(body, attribute="[lazy]")
        before = marker[: token.start()]
        text = self.rule(f"({within}) {quoted(before) if before else ''}", f"TEXT{len(self.rules)}")
        return f"{text}{'?' * (not before and within == ANYTHING)} {self.text(marker[token.start() :])}"

    def stray(self) -> str:
        """Any of the special tokens that replies pass over, which models write where templates do not."""
        return f"<[{','.join(map(str, self.silent))}]>" if self.silent else quoted(" ")

    def json(self, schema: Json, *, may_be_compact: bool = False) -> str:
        layout = JSON_LAYOUT | ({"item_separator": ", ?", "key_separator": ": ?"} if may_be_compact else {})
        own = guidance if isinstance(guidance := schema.get("x-guidance"), dict) else {}
        options = layout | own | {"lenient": self.lenient or asks_for_leniency(schema)}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def one_of(options: Iterable[str]) -> str:
    return "(" + " | ".join(option or quoted("") for option in options) + ")"


def as_regex(pattern: str) -> str:
    """Lark's form of a pattern, which ends at a slash or a line."""
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
    return "/" + re.sub(r"\\.|[/\n\r]", lambda found: escapes.get(found[0], found[0]), pattern) + "/"
