"""`fdecode generate`."""

import re
import subprocess
import sys

import pytest

from fdecode.cli.main import main
from fdecode.cli.terminal import write
from tests.support import real
from tests.support.marks import slow_but


def command(capsys, *arguments):
    try:
        status = main(["generate", *arguments])
    except SystemExit as exit_:
        status = exit_.code
    return status, *capsys.readouterr()


@pytest.mark.real
def test_the_default_model_answers_through_its_chat_template():
    arguments = [
        sys.executable,
        "-m",
        "fdecode",
        "generate",
        "What is the capital of France?",
        "--max-new-tokens",
        "12",
    ]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("The capital of France is Paris.")
    assert re.fullmatch(r"\d+ tokens in .* tokens/s\).*", done.stderr.splitlines()[-1])


@pytest.mark.real
@pytest.mark.usefixtures("no_compiler")
def test_compiling_without_a_compiler_warns_and_answers(capsys):
    with pytest.warns(UserWarning, match="no C\\+\\+ compiler"):
        result = command(capsys, "translate English to German: Thank you.", "--model", real.T5, "--compile")
    assert result[:2] == (0, "Vielen Dank.\n")


@pytest.mark.real
def test_a_seed_repeats_a_sample(capsys):
    arguments = ["Once", "--model", real.DISTILGPT2, "--max-new-tokens", "6", "--top-p", "0.95", "--seed"]
    first, again, other = (command(capsys, *arguments, seed)[1] for seed in "112")
    assert first == again != other


@pytest.mark.real
@pytest.mark.parametrize(
    "search",
    slow_but([[], ["--num-beams", "3"], ["--lookup"], ["--draft", real.T5]], ["--num-beams", "3"], ["--lookup"]),
)
def test_an_encoder_decoder_is_served(capsys, search):
    result = command(capsys, "translate English to German: Thank you.", "--model", real.T5, *search)
    assert result[:2] == (0, "Vielen Dank.\n")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--top-p", "1.5"], "top_p"),
        (["--temperature", "warm"], "--temperature"),
        (["--max-new-tokens", "0"], "--max-new-tokens"),
        (["--tempreture", "1"], "--tempreture"),
        (["--lookup", "--num-beams", "2"], "--lookup"),
        (["--json-schema", "no-such.json"], "no-such.json"),
        (["--json-schema", __file__], "as JSON"),
        (["--model", "./no/such/folder"], "no/such/folder"),
    ],
)
def test_a_mistake_gets_one_line(capsys, arguments, named):
    status, out, err = command(capsys, "Hi", *arguments)
    assert status != 0
    assert (out, err.count("\n")) == ("", 1)
    assert named in err


@pytest.mark.real
def test_stop_regex_and_schema_shape_the_output(capsys, tmp_path):
    schema = tmp_path / "schema.json"
    schema.write_text('{"type": "array", "items": {"const": "é"}, "minItems": 1, "maxItems": 1}\r\n', encoding="utf-16")
    arguments = ["Once upon a", "--model", real.DISTILGPT2, "--max-new-tokens", "12"]
    assert command(capsys, *arguments, "--stop", "im", "--stop", "zzz")[1] == " t\n"
    assert re.fullmatch("[0-9]{3}\n", command(capsys, *arguments, "--regex", "[0-9]{3}")[1])
    assert command(capsys, *arguments, "--json-schema", str(schema))[1] == '["é"]\n'


def test_markup_stays_text_and_control_codes_are_spelled_out(capsys):
    write("[bold]é[/bold]\t\x1b[2J\x07\r\x9b\n")
    assert capsys.readouterr().out == "[bold]é[/bold]\t\\x1b[2J\\x07\\r\\x9b\n"
