"""The results file: JSON Lines that only grow, so that a run can be killed at any moment and go on."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import filelock

from fdecode.api.saving.files import write_atomically
from fdecode.cli.fields import Json
from fdecode.cli.openai import to_batch_output
from fdecode.cli.prompts import Request
from fdecode.core.public import DecodeError

VERSION = 2
_OPENING = b'{"index": '
_ADVICE = "Choose another --output."
_NAMES = ("index", "id", "text", "turns", "finish_reason", "error", "format", "settings_hash", "prompt_hash")
_OF_REPLY = ("content", "reasoning_content", "tool_calls")  # from version 2 on


class Outcome(NamedTuple):
    fields: Json  # `text` and `finish_reason`, or `error`
    reply: Mapping[str, object] = {}  # the text as a message, if the prompt went through a chat template
    prompt_tokens: int = 0
    completion_tokens: int = 0


def result_of(request: Request, settings: str, outcome: Outcome, version: int) -> Json:
    fields, taken = outcome.fields, _NAMES if version == 1 else _NAMES + _OF_REPLY
    if "error" in fields:
        fields = {"error": f"{request.place}: {fields['error']}"}
    fields = fields | {name: outcome.reply[name] for name in taken if name in _OF_REPLY and name in outcome.reply}
    if request.openai is not None and version > 1:
        fields |= to_batch_output(request.openai, request.digest, fields, *outcome[2:])
        taken += ("response",)
    carried = {_free_name(name, taken, request.carried): value for name, value in request.carried.items()}
    origin = {"format": version, "settings_hash": settings, "prompt_hash": request.digest}
    return {"index": request.index, "id": request.id, **fields, **carried, **origin}


def _free_name(name: str, taken: Sequence[str], carried: Json) -> str:
    if name in taken:
        while (name := f"input_{name}") in carried:
            pass
    return name


def error_of(result: Json) -> str | None:
    """In OpenAI's form an error is an object, and a result that has none has null."""
    error = result.get("error")
    return error.get("message") if isinstance(error, dict) else error


def _is_whole(result: Json) -> bool:
    needed = [result.get("text"), result.get("finish_reason")] if result.get("error") is None else [error_of(result)]
    return all(isinstance(each, str) for each in needed)


class Results:
    """An open, locked results file. Nothing in it changes until all of it is known to belong to this run.

    `digests` are those of the prompts, by index. A line's `settings_hash` is one of the `accepted` hashes, the same
    throughout. Any further hashes, after dots, are of the model's `config`, and one of them must match. Prompts whose
    errors gave the `advice_taken` are tried again.
    """

    def __init__(
        self, path: Path, accepted: Sequence[str], config: str, digests: Sequence[str], advice_taken: str | None
    ) -> None:
        self.path, self.accepted, self.config = path, accepted, config
        self.digests, self.advice_taken = digests, advice_taken
        self.done: set[int] = set()
        self.errors: list[str] = []
        self.version = VERSION  # a file goes on in the version that it has, so that all its lines are alike
        if path.exists() and not path.is_file():
            raise DecodeError(f"{path} is not a regular file. {_ADVICE}")
        try:
            with ExitStack() as held:
                path.parent.resolve(strict=True)  # or the lock would make the folder
                held.enter_context(filelock.FileLock(f"{path.resolve()}.lock", timeout=0))
                self._read()
                self.file = path.open("ab")
                self.held = held.pop_all()
        except filelock.Timeout:
            raise DecodeError(f"Another run is writing to {path}. Wait for it, or stop it.") from None
        except OSError as error:
            raise DecodeError(f"Cannot write the results to {path}: {error.strerror or error}.") from error

    @property
    def settings(self) -> str:
        """The accepted hash that the file began with, or else the first."""
        return self.accepted[0]

    def add(self, result: Json) -> None:
        try:
            self.file.write(json.dumps(result).encode() + b"\n")
            self.file.flush()
            os.fsync(self.file.fileno())
        except OSError as error:
            raise DecodeError(f"Cannot write to {self.path}: {error.strerror}. Run again to go on.") from error
        self._note(result)

    def close(self) -> None:
        self.file.raw.close()  # all is flushed but what a full disk has refused, and that must not raise again
        self.held.close()

    def _note(self, result: Json) -> None:
        self.done.add(result["index"])
        self.version = result["format"]
        if (error := error_of(result)) is not None:
            self.errors.append(error)

    def _read(self) -> None:
        """Note what is done. Write the file anew if it has a torn last line, or the errors of mended prompts."""
        is_clean = True
        for number, line, result in self._lines() if self.path.exists() else ():
            is_clean = is_clean and result is not None and line.endswith(b"\n")
            if result is not None and result["index"] in self.done:
                raise DecodeError(f"{self.path} has two results for index {result['index']}. Remove line {number}.")
            if result is not None:
                self._note(result)
        if not is_clean:
            kept = (line.removesuffix(b"\n") + b"\n" for _, line, result in self._lines() if result is not None)
            write_atomically(self.path, kept)

    def _lines(self) -> Iterator[tuple[int, bytes, Json | None]]:
        """Each line with its number, and its result if that is to be kept."""
        with self.path.open("rb") as file:
            lines = (line for chunk in file for line in chunk.splitlines(keepends=True))  # at a lone \r too
            for number, line in enumerate(lines, 1):
                result = self._parsed(line, number) if line.strip() else None
                yield number, line, result if result is not None and self._is_current(result) else None

    def _parsed(self, line: bytes, number: int) -> Json | None:
        try:
            result = json.loads(line.decode("utf-8-sig"))
        except (ValueError, RecursionError):
            result = None
        # A kill leaves the start of a line, and a power cut may leave zeros.
        if (
            result is None
            and not line.endswith((b"\n", b"\r"))
            and _OPENING.startswith(line.rstrip(b"\0")[: len(_OPENING)])
        ):
            return None
        if not isinstance(result, dict) or "format" not in result or type(result.get("index")) is not int:
            raise DecodeError(f"Line {number} of {self.path} is not a result of `fdecode batch`. {_ADVICE}")
        if type(result["format"]) is not int or not 1 <= result["format"] <= VERSION:
            raise DecodeError(f"{self.path} has format version {result['format']!r:.20}. Upgrade fdecode.")
        if not _is_whole(result):
            raise DecodeError(
                f"Line {number} of {self.path} has lost its `text`, `finish_reason` or `error`. Remove that line, and "
                "its prompt is answered again."
            )
        return result

    def _is_current(self, result: Json) -> bool:
        settings, *config = str(result.get("settings_hash")).split(".")
        if settings not in self.accepted or (config and {*config}.isdisjoint(self.config.split("."))):
            raise DecodeError(
                f"{self.path} holds results of another model or config, another chat template or other settings. "
                f"{_ADVICE}"
            )
        self.accepted = [settings]
        index = result["index"]
        if 0 <= index < len(self.digests) and result.get("prompt_hash") == self.digests[index]:
            return self.advice_taken is None or self.advice_taken not in (error_of(result) or "")
        if error_of(result) is None:
            raise DecodeError(
                f"{self.path} holds a result for another prompt at index {index}. Results go by position, so keep "
                "every line in its place: put back one that you deleted, even a bad one. Or choose another --output."
            )
        return False
