import json

import pytest

import fdecode as fd
from tests.cli.support import TOKENIZER, save_model, status_of


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def options(folder):
    return ["--model", folder, "--no-compile", "--max-new-tokens", "6"]


@pytest.fixture
def output(tmp_path):
    return tmp_path / "results.jsonl"


@pytest.fixture
def generate(options, capsys):
    """Runs the command, and gives the answer."""

    def run(prompt, *more):
        capsys.readouterr()
        assert status_of("generate", prompt, *options, *more) == 0
        return capsys.readouterr().out.removesuffix("\n")

    return run


@pytest.fixture
def batch(options, tmp_path, output, capsys):
    """Runs the command on some lines or a file's bytes, and gives its status and what it said."""

    def run(lines, *more, name="prompts.jsonl"):
        if not isinstance(lines, bytes):
            lines = "".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines).encode()
        (tmp_path / name).write_bytes(lines)
        capsys.readouterr()
        status = status_of("batch", tmp_path / name, "--output", output, "--batch-size", 2, *options, *more)
        return status, capsys.readouterr().err

    return run


@pytest.fixture
def prompted(monkeypatch):
    """Each prompt that a command starts from, as its tokens' names with nothing between them, and specials in [[ ]]."""
    seen, init = [], fd.init

    def spy(model, ids, *others, **settings):
        if isinstance(ids[0], int):
            names = zip(ids, TOKENIZER.convert_ids_to_tokens(ids), strict=True)
            seen.append("".join(f"[[{name}]]" if token < 8 else name for token, name in names).replace("▁", ""))
        return init(model, ids, *others, **settings)

    monkeypatch.setattr(fd, "init", spy)
    return seen
