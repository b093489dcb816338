"""The results file of `fdecode batch`, and going on from it."""

import json
import re
import shutil
import subprocess
import sys
import time

import filelock
import pytest

from tests.cli.support import read, save_model, status_of
from tests.support import real
from tests.torchrun import torchrun

TEXTS = ["Once upon a", "Le café est", "1, 2, 3,", "The sky is", "def main():"]
FORMATS = real.DATA / "formats"


def prompts_of(texts):
    return [{"prompt": text} for text in texts]


def test_it_goes_on_from_any_cut(batch, output):
    batch(prompts_of(TEXTS), "--top-k", "40")
    whole, expected = output.read_bytes(), read(output)
    line_end = whole.index(b"\n")
    for cut in (3, line_end, line_end + 1, len(whole) - 20, len(whole)):
        output.write_bytes(whole[:cut])
        assert batch(prompts_of(TEXTS), "--top-k", "40", "--batch-size", "3")[0] == 0
        assert read(output) == expected


@pytest.mark.parametrize("newline", [b"\r\n", b"\r", b"\n\n"])
def test_results_that_were_saved_with_other_line_endings_are_kept(batch, output, newline):
    batch(prompts_of(TEXTS[:2]))
    output.write_bytes(output.read_bytes().replace(b"\n", newline).replace(b'"text": "', b'"text": "mine'))
    assert batch(prompts_of(TEXTS[:3]))[0] == 0
    assert [result["text"].startswith("mine") for result in read(output)] == [True, True, False]


def test_nothing_else_is_mixed_in_or_harmed(batch, output, tmp_path):
    batch(prompts_of(TEXTS[:2]))
    ours, templated = output.read_bytes(), save_model(tmp_path / "templated")
    (templated / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    others = [
        ["--model", templated],
        ["--model", save_model(tmp_path / "stored", repetition_penalty=1.5)],
        ["--quantize", "8"],
        ["--template-option", "enable_thinking=false"],
        ["--seed", "1"],
        ["--temperature", "0"],
    ]
    cases = [
        *((ours + b'{"ind', TEXTS, options, "other settings") for options in others),
        (ours, TEXTS[::-1], [], "another prompt"),
        (ours + ours, TEXTS, [], "two results"),
        (ours.replace(b'"format": 2', b'"format": 3'), TEXTS, [], "version 3"),
        (ours.replace(b'"text"', b'"mine"', 1), TEXTS, [], "Line 1 of"),
        (ours.replace(b'"finish_reason"', b'"why"'), TEXTS, [], "has lost its `text`"),
        (b"my notes", TEXTS, [], "Line 1"),
        (b'{"index": 0}\n', TEXTS, [], "Line 1"),
    ]
    for content, texts, options, cause in cases:
        output.write_bytes(content)
        status, said = batch(prompts_of(texts), *options)
        assert (status, said.count("\n"), output.read_bytes()) == (1, 1, content)
        assert cause in said
    with filelock.FileLock(f"{output}.lock"):
        assert "Another run" in batch(prompts_of(TEXTS))[1]


def test_a_user_is_told_to_keep_a_bad_line_and_can_put_any_line_back(batch, output):
    assert "Do not delete" in batch(["{oops", *prompts_of(TEXTS[:2])])[1]
    before = read(output)
    assert "put back one that you deleted" in batch(prompts_of(TEXTS[:2]))[1]
    assert batch(prompts_of(["Anything", *TEXTS[:2]]))[0] == 0
    assert read(output)[1:] == before[1:]


@pytest.mark.real
def test_results_of_the_first_format_can_be_continued(output):
    shutil.copy(FORMATS / "results-1.jsonl", output)
    options = ["--output", output, "--model", real.T5, "--max-new-tokens", "12", "--no-compile"]
    assert status_of("batch", FORMATS / "prompts.jsonl", *options) == 1  # its second line is bad
    assert [result.get("text") for result in read(output)] == ["Vielen Dank.", None, "Guten Morgen."]


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_openais_requests_goes_on_in_its_own_version(batch, output, version):
    whole = FORMATS / f"results-{version}-openai.jsonl"
    output.write_text("".join(whole.read_text().splitlines(keepends=True)[:2]))
    assert batch((FORMATS / "prompts-openai.jsonl").read_bytes())[0] == 1  # its first line is bad

    def lasting(path):
        return re.sub(r'"created": \d+|"settings_hash": "[^"]*"', "", json.dumps(read(path)))

    assert lasting(output) == lasting(whole)


def in_the_first_form(result):
    return result | {"text": result["text"].strip(), "settings_hash": result["settings_hash"].partition(".")[0]}


def test_a_job_begun_without_the_stored_settings_goes_on_without_them(batch, output, tmp_path):
    model = save_model(tmp_path / "model", do_sample=True, temperature=9.0)
    whole = FORMATS / "results-1-flags-alone.jsonl"
    output.write_text(whole.read_text().splitlines(keepends=True)[0])
    assert batch(prompts_of(TEXTS), "--model", model)[0] == 0
    stripped = [list(map(in_the_first_form, read(path))) for path in (output, whole)]
    assert stripped[0] == stripped[1]
    output.unlink()
    batch(prompts_of(TEXTS), "--model", model)
    assert [result["text"].strip() for result in read(output)] != [result["text"] for result in stripped[1]]


@pytest.mark.real
@pytest.mark.slow
def test_a_killed_run_is_finished_by_two_ranks_with_the_same_results(batch, output, tmp_path):
    options = ["--model", real.DISTILGPT2, "--max-new-tokens", "4", "--batch-size", "2", "--top-k", "40"]
    batch(prompts_of(TEXTS * 4), *options)
    resumed = tmp_path / "resumed.jsonl"
    arguments = ["batch", tmp_path / "prompts.jsonl", "--output", resumed, *options]
    with subprocess.Popen([sys.executable, "-m", "fdecode", *arguments], stderr=subprocess.DEVNULL) as first:
        while first.poll() is None and not (resumed.exists() and resumed.stat().st_size):
            time.sleep(0.01)
        first.kill()
    assert 0 < resumed.stat().st_size < output.stat().st_size
    done = torchrun("fdecode", *arguments)
    assert done.returncode == 0, done.stderr
    assert read(resumed) == read(output)
    assert len({result["text"] for result in read(output)}) > len(TEXTS)  # equal prompts draw apart
