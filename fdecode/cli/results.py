"""The results file: JSON Lines that only grow, so that a run can be killed at any moment and go on."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from io import BufferedRandom
from pathlib import Path

from fdecode.api.saving.files import write_atomically
from fdecode.cli.prompts import Json, Line
from fdecode.core.public import DecodeError

VERSION = 1
_OPENING = b'{"index": '
_ADVICE = "Choose another --output."


def result_of(line: Line, settings: str, outcome: dict[str, str]) -> Json:
    """`outcome` has `text` and `finish_reason`, or `error`."""
    if "error" in outcome:
        outcome = {"error": f"line {line.number}: {outcome['error']}"}
    origin = {"format": VERSION, "settings_hash": settings, "prompt_hash": line.digest}
    return {"index": line.index, "id": line.fields.get("id"), **outcome, **origin}


class Results:
    """An open, locked results file. Nothing in it changes until all of it is known to belong to this run.

    `digests` are those of the prompts, by index.
    """

    def __init__(self, path: Path, settings: str, digests: Sequence[str]) -> None:
        self.path, self.settings, self.digests = path, settings, digests
        self.done: set[int] = set()
        self.errors: list[str] = []
        try:
            while not self._open():
                pass
        except OSError as error:
            raise DecodeError(f"Cannot write the results to {path}: {error.strerror or error}.") from error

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

    def _note(self, result: Json) -> None:
        self.done.add(result["index"])
        if "error" in result:
            self.errors.append(result["error"])

    def _open(self) -> bool:
        """False if the file had to be written anew, without a torn last line or the errors of mended prompts."""
        if self.path.exists() and not self.path.is_file():
            raise DecodeError(f"{self.path} is not a regular file. {_ADVICE}")
        self.file, self.done, self.errors = self.path.open("a+b"), set(), []
        try:
            _lock(self.file, self.path)
            kept = sum(len(line) for line in self._kept_lines(note=True))
            if kept == self.file.tell() and self._ends_a_line(kept):
                return True
            write_atomically(self.path, self._kept_lines(note=False))
        except BaseException:
            self.close()
            raise
        self.close()
        return False

    def _ends_a_line(self, size: int) -> bool:
        self.file.seek(max(size - 1, 0))
        return self.file.read() in (b"", b"\n")

    def _kept_lines(self, *, note: bool) -> Iterator[bytes]:
        self.file.seek(0)
        for number, line in enumerate(self.file, 1):
            result = self._parsed(line, number) if line.strip() else None
            if result is None or not self._is_current(result):
                continue
            if note and result["index"] in self.done:
                raise DecodeError(f"{self.path} has two results for index {result['index']}. Remove line {number}.")
            if note:
                self._note(result)
            yield line.removesuffix(b"\n") + b"\n"

    def _parsed(self, line: bytes, number: int) -> Json | None:
        try:
            result = json.loads(line.decode("utf-8-sig"))
        except (ValueError, RecursionError):
            result = None
        # A kill leaves the start of a line, and a power cut may leave zeros.
        if result is None and not line.endswith(b"\n") and _OPENING.startswith(line.rstrip(b"\0")[: len(_OPENING)]):
            return None
        if not isinstance(result, dict) or "format" not in result or type(result.get("index")) is not int:
            raise DecodeError(f"Line {number} of {self.path} is not a result of `fdecode batch`. {_ADVICE}")
        if result["format"] != VERSION:
            raise DecodeError(f"{self.path} has format version {result['format']!r:.20}. Upgrade fdecode.")
        return result

    def _is_current(self, result: Json) -> bool:
        if result.get("settings_hash") != self.settings:
            raise DecodeError(f"{self.path} holds results of another model or other settings. {_ADVICE}")
        index = result["index"]
        if 0 <= index < len(self.digests) and result.get("prompt_hash") == self.digests[index]:
            return True
        if "error" not in result:
            raise DecodeError(f"{self.path} holds a result for another prompt at index {index}. {_ADVICE}")
        return False


def _lock(file: BufferedRandom, path: Path) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ours = os.path.samestat(os.fstat(file.fileno()), path.stat())
        except BlockingIOError:
            ours = False
        if not ours:
            raise DecodeError(f"Another run is writing to {path}. Wait for it, or stop it.")
