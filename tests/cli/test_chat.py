"""`fdecode chat`."""

import io
import json
import shutil
from unittest.mock import Mock

import pytest
import transformers as hf

import fdecode as fd
from tests.cli.support import read, status_of
from tests.support import real


@pytest.fixture
def chat(options, capsys, monkeypatch, tmp_path):
    """Types the lines, and gives the answers and what else was said."""
    monkeypatch.chdir(tmp_path)

    def run(lines, *more):
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        assert status_of("chat", *options, *more) == 0
        answers, said = capsys.readouterr()
        return answers.splitlines(), said

    return run


def saved(path):
    return [message["content"] for message in json.loads(path.read_text())["messages"]]


@pytest.mark.parametrize("search", [[], ["--num-beams", "2"], ["--lookup"]])
def test_each_answer_is_that_of_the_whole_conversation(chat, batch, output, tmp_path, search):
    answers, _ = chat(["one", "wrong", "/back", "", "two \\", "lines", "//three", "/save a chat.json"], *search)
    assert saved(tmp_path / "a chat.json") == ["one", answers[0], "two \nlines", answers[2], "/three", answers[3]]
    batch([{"turns": ["one", "two \nlines", "/three"]}], *search)
    assert read(output)[0]["turns"] == [answers[0], *answers[2:]]


def test_no_turn_is_run_twice(chat, monkeypatch):
    fed, forward = [], hf.LlamaModel.forward

    def counted(self, input_ids=None, **inputs):
        fed.append(input_ids.numel())
        return forward(self, input_ids, **inputs)

    monkeypatch.setattr(hf.LlamaModel, "forward", counted)
    chat(["x" * 100, "a", "/retry", "b", "/back", "/back", "c"])
    assert [count > 100 for count in fed if count > 40] == [True]


def test_a_retry_replaces_the_answer_with_another(chat, tmp_path):
    answers, _ = chat(["hi", *["/retry"] * 4, "/save chat.json", "/quit", "unread"], "--seed", 0, "--system", "Be kind")
    assert len(answers) == 5 and len(set(answers)) > 1
    assert saved(tmp_path / "chat.json") == ["Be kind", "hi", answers[4]]


@pytest.mark.parametrize("kept", [0, 3])
def test_an_interrupt_stops_the_answer_and_loses_nothing(chat, generate, monkeypatch, tmp_path, kept):
    expected, calls, greedy = generate("hi", "--max-new-tokens", kept) if kept else "", [], fd.greedy_step

    def interrupted(*arguments, **settings):
        state = greedy(*arguments, **settings)
        calls.append(state)
        if len(calls) == kept + 1:
            raise KeyboardInterrupt
        return state

    monkeypatch.setattr("fdecode.api.generate.searches.greedy_step", interrupted)
    answers, _ = chat(["hi", "more", "/save chat.json"])
    assert answers[0] == expected and saved(tmp_path / "chat.json") == ["hi", expected, "more", answers[1]]


@pytest.mark.parametrize("place", ["fdecode.with_cache", "fdecode.Chat.replies"])
def test_an_interrupt_before_or_after_the_steps_loses_nothing_either(chat, monkeypatch, tmp_path, place):
    monkeypatch.setattr(place, Mock(side_effect=KeyboardInterrupt))
    answers, _ = chat(["hi", "/save chat.json"])
    assert saved(tmp_path / "chat.json") == ["hi", "".join(answers)]


def test_a_saved_conversation_goes_on(chat, tmp_path):
    shutil.copy(real.DATA / "formats" / "chat-1.json", tmp_path / "chat.json")
    (answer,), _ = chat(["And then?", "/save chat.json"], "--resume", "chat.json")
    assert saved(tmp_path / "chat.json") == ["Be brief.", "Héllo", "Hi.", "And then?", answer]
    (tmp_path / "chat.json").write_text('{"id": 7, "messages": [{"role": "user", "content": "a"}]}')
    chat(["/retry", "/save chat.json"], "--resume", "chat.json")
    assert json.loads((tmp_path / "chat.json").read_text())["id"] == 7


def test_a_mistake_gets_one_line_and_the_chat_goes_on(chat, tmp_path):
    (tmp_path / "notes").write_text("mine")
    mistakes = {"/save": "Name a file", "/save notes": "exists", "/save no/where": "No such", "/rety": "not a command"}
    mistakes |= {"x" * 300: "takes 200", "caf\udce9": "not valid text"}
    answers, said = chat(["/retry", "/back", "hi", *mistakes, "/save chat.json"])
    errors = [line for line in said.splitlines() if line.startswith("fdecode: error")]
    assert all(cause in line for line, cause in zip(errors, ["no message"] * 2 + [*mistakes.values()], strict=True))
    assert (tmp_path / "notes").read_text() == "mine" and saved(tmp_path / "chat.json") == ["hi", *answers]
