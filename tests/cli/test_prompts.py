"""Files of prompts, as people save them."""

import json

import pytest

import fdecode as fd
from fdecode.cli.prompts import read_prompts
from tests.cli.support import read, status_of

TEXTS = ["Once upon a", "Le café est", "1, 2, 3,", "你好", "そうですね…", "ਸਤ ਸ੍ਰੀ", " one\u2028line 😀 "]
ROWS = [{"id": "a", "prompt": 'Say "é",\nthen; stop', "temperature": 0.5, "seed": 3}, {"id": "b", "prompt": "Hi"}]
CELL = '"Say ""é"",\nthen; stop"'


@pytest.fixture
def requests(tmp_path):
    def of(name, content, encoding=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_prompts(tmp_path / name, encoding))

    return of


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n\n"])
def test_the_way_that_a_file_is_saved_changes_nothing(requests, encoding, newline):
    records = [{"prompt": text} for text in TEXTS]
    files = {
        "prompts.txt": TEXTS,
        "prompts.JSONL": map(json.dumps, records),
        "array.json": json.dumps(records, indent=2).splitlines(),
        "array.jsonl": json.dumps(records, indent=2).splitlines(),
        "strings.json": [json.dumps(TEXTS)],
        "lines.json": map(json.dumps, records),
        "prompts.csv": ["prompt", *TEXTS],
    }
    for name, lines in files.items():
        found = requests(name, newline.join(lines).encode(encoding))
        assert [(each.index, each.fields) for each in found] == list(enumerate(records))


@pytest.mark.parametrize(
    "table",
    [
        f"id,prompt,temperature,seed\na,{CELL},0.5,3\nb,Hi,,\n",
        f"sep=;\r\nID;Prompt;Temperature ;Seed;;\r\na;{CELL};0,5;3,0;;\r\n;;;;;\r\nb;Hi\r\n".replace(",\n", ",\r\n"),
        f"My prompts\t\t\t\n\n\ufeffid\tprompt\ttemperature\tseed\na\t{CELL}\t.5\t 3 \nb\tHi\t\t",
        f"id, prompt, temperature, seed\na, {CELL}, 0.5E+00, 3\nid, prompt, temperature, seed\nb, Hi, ,",
    ],
)
def test_a_table_means_what_its_json_does(requests, table):
    expected = requests("prompts.json", json.dumps(ROWS))
    assert [(each.fields, each.digest) for each in requests("prompts.csv", table)] == [
        (row, each.digest) for row, each in zip(ROWS, expected, strict=True)
    ]


def test_a_bad_row_spoils_only_itself(requests):
    found = requests("prompts.csv", 'prompt,seed\n"a\nb",1\nc,1,d\ne,1.000\n,2\n"g" h,2\nf,2')
    assert [each.place for each in found] == [f"line {number}" for number in (2, 4, 5, 6, 7, 8)]
    causes = zip(found[1:5], ("more cells", "integer", "`prompt`", "quotes"), strict=True)
    assert all(cause in each.error for each, cause in causes) and found[5].error is None
    assert requests("prompts.csv", 'prompt,stop\na,"\n"')[0].fields["stop"] == "\n"


@pytest.mark.parametrize("first", ['[{"role": "user", "content": "Hi"}]', '[{"role": "us', "["])
def test_a_first_line_that_looks_like_an_array_is_one_bad_line(requests, first):
    found = requests("prompts.jsonl", f'{first}\n{{"prompt": "fine"}}\n')
    assert [(each.place, each.error is None) for each in found] == [("line 1", False), ("line 2", True)]


def test_a_seed_may_be_as_long_as_a_hash(requests):
    assert requests("prompts.jsonl", json.dumps({"prompt": "a", "seed": 2**128}))[0].error is None


def test_another_encoding_is_read_when_it_is_named(requests, batch, output):
    content = "fine\n“café”\nfine".encode("windows-1252")
    errors = [each.error for each in requests("prompts.txt", content)]
    assert errors[::2] == [None, None] and "--encoding" in errors[1]
    assert requests("prompts.txt", content, "windows-1252")[1].fields == {"prompt": "“café”"}
    assert batch(content, name="prompts.txt")[0] == 1
    assert batch(content, "--encoding", "cp1252", name="prompts.txt")[0] == 0 and len(read(output)) == 3


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        *(
            ("mixed.txt", "First\r\n".encode("utf-16") + added.encode(), "one encoding")
            for added in (
                "Hello\n",
                "Hello!\n",
                "Hi there",
                "Summarize.",
                "Привет мир!",
                "Où est le café?\n",
                "ab\ncd\nef\n\n",
            )
        ),
        ("mixed.txt", "A\n".encode("utf-16") + b"Hi there!\n" + "B\n".encode("utf-16-le"), "line 2 looks like UTF-8"),
        ("prompts.csv", "id,question\n1,Why?", "`prompt` column"),
        ("prompts.csv", "prompt,Prompt\na,b", "two columns"),
        ("prompts.csv", 'id,prompt\n1,a\n2,"b\n3,c', "Line 3"),
        ("prompts.json", '[{"prompt": "a"},\n]', "line 2"),
        ("prompts.json", "[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_trusted_is_refused_whole(requests, name, content, cause):
    with pytest.raises(fd.DecodeError, match=cause):
        requests(name, content)


def test_an_encoding_that_the_file_denies_is_refused(requests):
    with pytest.raises(fd.DecodeError, match="mark of utf-8"):
        requests("prompts.txt", "café".encode("utf-8-sig"), "cp1252")


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), ("empty", "no prompts"), ("", "regular file")])
def test_a_missing_or_empty_file_gets_one_line(tmp_path, output, capsys, name, cause):
    (tmp_path / "empty").write_text("\n")
    assert status_of("batch", tmp_path / name, "--output", output) == 1
    assert cause in capsys.readouterr().err and not output.exists()


@pytest.mark.parametrize(
    "table",
    [
        'id\tprompt\n1\t"Hi, she said\n2\tplain\n3\t6 inches is 6"\n4\tend\n',
        'prompt\n"Hi\nx = "" is empty\nis 6"\nend\n',
    ],
)
def test_a_quote_in_a_tsv_swallows_no_rows(requests, table):
    with pytest.raises(fd.DecodeError, match=r"Lines 2 to 4 .* may be one row"):
        requests("prompts.tsv", table)
