"""`fdecode batch`."""

import fcntl
import json
import shutil
import subprocess
import sys
import time

import pytest

from fdecode.cli.main import main
from fdecode.cli.prompts import MAX_LINE, read_prompts
from tests.support import real
from tests.torchrun import torchrun

TEXTS = ["Once upon a", "Le café est", "1, 2, 3,", "The sky is", "def main():"]
OPTIONS = ["--model", real.DISTILGPT2, "--max-new-tokens", "4", "--batch-size", "2"]


@pytest.fixture(autouse=True)
def _models_load_once(monkeypatch):
    for module in ("batch", "generate", "options"):
        monkeypatch.setattr(
            f"fdecode.cli.{module}.load_model", lambda name, _: (real.optimized(name), real.tokenizer(name))
        )


@pytest.fixture
def output(tmp_path):
    return tmp_path / "results.jsonl"


@pytest.fixture
def batch(tmp_path, output, capsys):
    """Runs the command on some lines, and gives its status and what it said."""

    def run(lines, *options):
        prompts = tmp_path / "prompts.jsonl"
        prompts.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))
        return main(["batch", str(prompts), "--output", str(output), *OPTIONS, *options]), capsys.readouterr().err

    return run


def read(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda result: result["index"])


def prompts_of(texts):
    return [{"prompt": text} for text in texts]


@pytest.mark.real
@pytest.mark.parametrize("search", [[], ["--num-beams", "2"], ["--lookup"]])
def test_each_line_gets_what_generate_gives_with_its_settings(batch, output, capsys, search):
    settings = [{}, {"temperature": 1.5, "seed": 3}, {"max_new_tokens": 2}, {"stop": " "}, {"regex": "[0-9]{2}"}]
    lines = [{"id": f"p{index}", "prompt": "Once upon a", **own} for index, own in enumerate(settings)]
    status, said = batch(lines, *search)
    assert status == 0 and "5/5" in said
    for index, (result, own) in enumerate(zip(read(output), settings, strict=True)):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in own.items()]
        main(["generate", "Once upon a", *OPTIONS[:4], *search, *flags])
        assert (result["index"], result["id"], result["text"] + "\n") == (index, f"p{index}", capsys.readouterr().out)
    assert [result["finish_reason"] for result in read(output)][2:] == ["length", "stop", "eos"]


@pytest.mark.real
def test_messages_go_through_the_chat_template(batch, output):
    question = "What is the capital of France?"
    batch([{"prompt": question}, {"messages": [{"role": "user", "content": question}]}], "--model", real.SMOLLM)
    assert [result["text"] for result in read(output)] == ["The capital of France"] * 2


@pytest.mark.real
def test_bad_lines_are_reported_by_number_and_can_be_mended(batch, output):
    bad = {
        "{oops": "not JSON",
        "[1]": "object",
        '{"promt": "a"}': "Did you mean `prompt`",
        '{"prompt": "a", "top_p": 2}': "top_p",
        '{"prompt": "a", "temperature": "hot"}': "temperature",
        '{"prompt": "a", "top_p": NaN}': "finite",
        '{"prompt": "a", "stop": [1]}': "stop",
        '{"prompt": "a", "max_new_tokens": 5000}': "1024 positions",
        '{"prompt": "\\ud800"}': "usable JSON",
        '{"messages": [{"role": "user", "content": "a"}]}': "chat template",
        json.dumps({"prompt": "a " * 2000}): "takes 1024",
        "[" * 100_000: "usable JSON",
        "x" * (MAX_LINE + 1): "1,000,000 characters",
    }
    for _ in range(2):  # a second run adds nothing, and says the same
        status, said = batch(["", *bad, {"prompt": "Fine"}])
        *errors, fine = read(output)
        assert status == 1 and fine["text"]
        for number, (result, cause) in enumerate(zip(errors, bad.values(), strict=True), 2):
            assert result["error"].startswith(f"line {number}: ") and cause in result["error"]
            assert f"line {number}: " in said
    assert batch(prompts_of(["a"] * len(bad) + ["Fine"]))[0] == 0
    assert ["error" in result for result in read(output)] == [False] * (len(bad) + 1)
    assert read(output)[-1] == fine


@pytest.mark.real
def test_it_goes_on_from_any_cut(batch, output):
    batch(prompts_of(TEXTS), "--top-k", "40")
    whole, expected = output.read_bytes(), read(output)
    line_end = whole.index(b"\n")
    for cut in (3, line_end, line_end + 1, len(whole) - 20, len(whole)):
        output.write_bytes(whole[:cut])
        assert batch(prompts_of(TEXTS), "--top-k", "40", "--batch-size", "3")[0] == 0
        assert read(output) == expected


@pytest.mark.real
def test_nothing_else_is_mixed_in_or_harmed(batch, output):
    real.optimized(real.T5)  # loading writes to stderr
    batch(prompts_of(TEXTS[:2]))
    ours = output.read_bytes()
    cases = [
        (ours + b'{"ind', TEXTS, ["--top-k", "3"], "other settings"),
        (ours, TEXTS, ["--model", real.T5], "another model"),
        (ours, TEXTS[::-1], [], "another prompt"),
        (ours + ours, TEXTS, [], "two results"),
        (ours.replace(b'"format": 1', b'"format": 2'), TEXTS, [], "version 2"),
        (b"my notes", TEXTS, [], "Line 1"),
        (b'{"index": 0}\n', TEXTS, [], "Line 1"),
    ]
    for content, texts, options, cause in cases:
        output.write_bytes(content)
        status, said = batch(prompts_of(texts), *options)
        assert (status, said.count("\n"), output.read_bytes()) == (1, 1, content)
        assert cause in said
    with output.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another run" in batch(prompts_of(TEXTS))[1]


@pytest.mark.real
def test_results_of_the_first_format_can_be_continued(output):
    folder = real.DATA / "formats"
    shutil.copy(folder / "results-1.jsonl", output)
    options = ["--output", str(output), "--model", real.T5, "--max-new-tokens", "12"]
    assert main(["batch", str(folder / "prompts.jsonl"), *options]) == 1  # its second line is bad
    assert [result.get("text") for result in read(output)] == ["Vielen Dank.", None, "Guten Morgen."]


@pytest.mark.real
@pytest.mark.slow
def test_a_killed_run_is_finished_by_two_ranks_with_the_same_results(batch, output, tmp_path):
    batch(prompts_of(TEXTS * 4), "--top-k", "40")
    resumed = tmp_path / "resumed.jsonl"
    arguments = ["batch", tmp_path / "prompts.jsonl", "--output", resumed, *OPTIONS, "--top-k", "40"]
    with subprocess.Popen([sys.executable, "-m", "fdecode", *arguments], stderr=subprocess.DEVNULL) as first:
        while first.poll() is None and not (resumed.exists() and resumed.stat().st_size):
            time.sleep(0.01)
        first.kill()
    assert 0 < resumed.stat().st_size < output.stat().st_size
    done = torchrun("fdecode", *arguments)
    assert done.returncode == 0, done.stderr
    assert read(resumed) == read(output)
    assert len({result["text"] for result in read(output)}) > len(TEXTS)  # equal prompts draw apart


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n\n"])
def test_the_way_that_a_file_is_saved_changes_nothing(tmp_path, encoding, newline):
    texts = [*TEXTS, " one\u2028line 😀 "]
    plain, lines = tmp_path / "prompts.txt", tmp_path / "prompts.JSONL"
    plain.write_bytes(newline.join(texts).encode(encoding))
    lines.write_bytes("".join(json.dumps(each) + newline for each in prompts_of(texts)).encode(encoding))
    for path in (plain, lines):
        assert [(line.index, line.fields["prompt"]) for line in read_prompts(path)] == list(enumerate(texts))


def test_bytes_that_are_not_text_spoil_only_their_line(tmp_path):
    (path := tmp_path / "prompts.txt").write_bytes("fine\ncafé\nfine".encode("latin-1"))
    assert [line.error for line in read_prompts(path)] == [None, "It is not valid text. Save the file as UTF-8.", None]


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), ("empty", "no prompts"), ("", "regular file")])
def test_a_missing_or_empty_file_gets_one_line(tmp_path, output, capsys, name, cause):
    (tmp_path / "empty").write_text("\n")
    assert main(["batch", str(tmp_path / name), "--output", str(output)]) == 1
    assert cause in capsys.readouterr().err and not output.exists()
