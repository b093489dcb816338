"""`fdecode chat`: a conversation in the terminal. Old states stay good, so no turn is run twice, whatever is undone."""

import argparse
import contextlib
import io
import itertools
import json
import sys
import time
from collections import deque
from pathlib import Path

import fdecode as fd
from fdecode.api.saving.files import write_atomically
from fdecode.cli.answers import Answerer
from fdecode.cli.fields import Json, check_messages
from fdecode.cli.generate import report
from fdecode.cli.loading import load_model
from fdecode.cli.options import add_decoding_options
from fdecode.cli.terminal import error_line, printable, write

_HELP = """\
/retry      answer the last message again
/back       take back the last message and its answer
/save FILE  save the conversation, for `fdecode chat --resume FILE`
/quit       leave, as Ctrl-D does
Ctrl-C stops an answer and keeps it. End a line with \\ to go on in the next. Type // for a / that starts a message."""
_RETRY_TEMPERATURE = 0.7  # for a greedy chat, which would only say the same again


def add_command(commands: argparse._SubParsersAction) -> None:
    summary = "Talk with a model. Each turn runs only the tokens that are new."
    raw = argparse.RawDescriptionHelpFormatter
    parser = commands.add_parser(
        "chat", help=summary, description=f"{summary}\n\n{_HELP}", formatter_class=raw, allow_abbrev=False
    )
    parser.add_argument("--resume", type=Path, metavar="FILE", help="go on with a conversation from /save")
    add_decoding_options(parser)
    parser.set_defaults(run=_chat)


class Conversation:
    def __init__(self, answerer: Answerer, saved: Json, files: set[Path]) -> None:
        self.answerer, self.saved = answerer, saved  # it may have `tools`, and fields that are not ours
        self.messages: list[Json] = saved["messages"]
        self.files = files  # those that hold this conversation, and so may be written over
        self.states: deque[fd.State] = deque(maxlen=3)  # the older ones serve caches that cannot be cropped
        seed = answerer.arguments.seed
        self.seeds = itertools.repeat(None) if seed is None else itertools.count(seed)

    def ask(self, text: str) -> None:
        self._answer([*self.messages, {"role": "user", "content": text}], {})

    def retry(self) -> None:
        options = self.answerer.rules({}).options
        samples = options.do_sample and options.temperature != 0
        self._answer(self.messages[: self._last_question() + 1], {} if samples else {"temperature": _RETRY_TEMPERATURE})

    def back(self) -> None:
        question = self.messages[index := self._last_question()].get("content")
        self.messages = self.messages[:index]
        _say(f"Took back {question!r:.60}.")

    def save(self, name: str) -> None:
        if not name or not self.messages:
            raise fd.DecodeError("There is nothing to save yet." if name else "Name a file, as in /save chat.json.")
        try:
            path = Path(name).expanduser().resolve()
            if path.exists() and path not in self.files:
                raise fd.DecodeError(f"{name} exists, and does not hold this conversation. Choose another name.")
            write_atomically(path, [json.dumps(self.saved | {"messages": self.messages}).encode() + b"\n"])
        except (OSError, RuntimeError) as error:
            raise fd.DecodeError(f"Cannot write {name}: {getattr(error, 'strerror', error)}.") from error
        self.files.add(path)
        _say(f"Saved to {name}.")

    def _last_question(self) -> int:
        if not (places := [index for index, message in enumerate(self.messages) if message["role"] == "user"]):
            raise fd.DecodeError("There is no message yet.")
        return places[-1]

    def _answer(self, messages: list[Json], settings: Json) -> None:
        """The conversation takes each piece before it is shown, so it is whole wherever an interrupt comes."""
        answerer, before, answer = self.answerer, self.messages, {"role": "assistant", "content": ""}
        after, started, state, rules = [*messages, answer], time.perf_counter(), None, None
        self.messages = after if len(messages) > len(before) else before  # a retry keeps the old answer for now
        request = {"messages": messages, "tools": self.saved.get("tools"), **settings}
        try:
            rules = answerer.rules(request)
            state = fd.with_cache(answerer.start(request, next(self.seeds)), *self.states)
            for state, text in answerer.stream(state, rules):  # noqa: B020
                answer["content"] += text
                self.messages = after if text or state.finished else self.messages
                write(text)
        except KeyboardInterrupt:
            pass
        except fd.DecodeError:
            self.messages = before
            raise
        finally:
            write("" if state is None else "\n")
        if state is not None and rules is not None and rules.chat is not None:
            answer.update(*rules.chat.replies(fd.with_budget(state, 0)))  # an interrupted turn has ended too
            if state.cache is not None:
                self.states.append(state)
            report(state, time.perf_counter() - started)


def _chat(arguments: argparse.Namespace) -> int:
    saved, files = {"messages": []}, set()
    if arguments.resume is not None:
        saved, files = _read_saved(arguments.resume), {arguments.resume.resolve()}
    if arguments.system is not None:
        first = next(iter(saved["messages"]), {})
        if first.get("role") != "system":
            saved["messages"].insert(0, {"role": "system", "content": arguments.system})
        elif first.get("content") != arguments.system:
            raise fd.DecodeError(f"{arguments.resume} has another system message. Leave out --system.")
    loaded = load_model(arguments.model, arguments)
    if not loaded.tokenizer.chat_template:
        raise fd.DecodeError(f"{arguments.model} has no chat template. Use a chat model, or `fdecode generate`.")
    chat = Conversation(Answerer(loaded, arguments), saved, files)
    _prepare_input()
    while True:
        try:
            if not _obey(chat, _read_message()):
                return 0
        except EOFError:
            return 0
        except KeyboardInterrupt:
            _say("\nType /quit or Ctrl-D to leave.")
        except fd.DecodeError as error:
            sys.stderr.write(error_line(str(error)))


def _obey(chat: Conversation, line: str) -> bool:
    """False if the user leaves."""
    match line.strip().split(maxsplit=1):
        case []:
            pass
        case ["/quit" | "/exit"]:
            return False
        case ["/retry"]:
            chat.retry()
        case ["/back"]:
            chat.back()
        case ["/save", *name]:
            chat.save("".join(name))
        case ["/help"]:
            _say(_HELP)
        case _ if line.startswith("/") and not line.startswith("//"):
            raise fd.DecodeError(f"{line:.40} is not a command. /help lists them, and // starts a message with a /.")
        case _:
            chat.ask(line.removeprefix("/"))
    return True


def _prepare_input() -> None:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # so that bad bytes spoil one message, and not the chat
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):  # Windows' console edits lines by itself
            import readline  # importing it gives `input` editing and history

            readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines are one message
        _say("Type a message, or /help.")


def _read_message() -> str:
    lines: list[str] = []
    is_typed = sys.stdin.isatty() and sys.stdout.isatty()
    while (line := input((". " if lines else "> ") if is_typed else "").removesuffix("\r")).endswith("\\"):
        lines.append(line[:-1])
    return "\n".join([*lines, line])


def _read_saved(path: Path) -> Json:
    try:
        saved = json.loads(path.read_bytes())
        saved = saved if isinstance(saved, dict) else {"messages": saved}
        check_messages(saved.get("messages"))
    except OSError as error:
        raise fd.DecodeError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise fd.DecodeError(f"{path} is not a saved conversation: {error}") from error
    return saved


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)
