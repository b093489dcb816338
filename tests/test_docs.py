"""The README's and the manual's examples run, and the manual leaves nothing out."""

import re
from pathlib import Path

import pytest

from fdecode.api.generate import options
from fdecode.cli.main import main

ROOT = Path(__file__).parent.parent
PATHS = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = {path.name: path.read_text() for path in PATHS}
CODE = {name: "".join(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)) for name, text in PAGES.items()}
PROGRAMS = {name: CODE["index.md"] * ("index.md#setup" in PAGES[name]) + code for name, code in CODE.items() if code}


def run_page(page, folder, monkeypatch):
    monkeypatch.chdir(folder)
    exec(compile(PROGRAMS[page], page, "exec"), {"__name__": "page"})


@pytest.mark.real
@pytest.mark.parametrize("page", PROGRAMS)
@pytest.mark.rotates(6, page=["README.md", "sampler.md"])
def test_a_pages_blocks_run_as_one_program(page, tmp_path, monkeypatch):
    run_page(page, tmp_path, monkeypatch)


@pytest.mark.real
@pytest.mark.slow
@pytest.mark.usefixtures("no_compiler")
def test_the_page_that_compiles_a_model_runs_without_a_compiler_too(tmp_path, monkeypatch, capsys):
    run_page("fast.md", tmp_path, monkeypatch)
    assert "not compiled" in capsys.readouterr().out


@pytest.mark.real
def test_the_tree_in_the_manual_is_what_its_example_prints(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("NO_COLOR", "1")
    run_page("show.md", tmp_path, monkeypatch)
    assert f"```text\n{capsys.readouterr().out}```" in PAGES["show.md"]


def test_every_option_of_generate_is_listed():
    assert [name for name in options.KNOWN if f"`{name}`" not in PAGES["generate.md"]] == []


@pytest.mark.parametrize("command", ["batch", "chat"])
def test_every_option_of_the_command_line_is_listed(capsys, command):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flags = set(re.findall(r"--[a-z-]+[a-z]", capsys.readouterr().out)) - {"--help"}
    assert [flag for flag in flags if flag not in PAGES["cli.md"] + PAGES["batch.md"]] == []


def test_every_page_and_recipe_is_listed():
    assert len(PAGES) == len(PATHS)  # no two have one name
    assert [name for name in PAGES.keys() - {"README.md", "index.md"} if f"{name})" not in PAGES["index.md"]] == []
    assert [path.name for path in ROOT.glob("examples/*.py") if path.name not in PAGES["recipes.md"]] == []


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"])
def test_links_lead_somewhere_in_the_pages_that_mkdocs_does_not_check(name):
    links = re.findall(r"\]\(([\w./]+)(?:#([\w-]+))?\)", (ROOT / name).read_text())
    assert links and [path for path, _ in links if not (ROOT / path).exists()] == []
    assert [link for link in links if link[1] and link[1] not in anchors(ROOT / link[0])] == []


def anchors(path):
    headings = re.findall(r"^#+ (.+)", path.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_recipes_that_are_shown_include_their_source():
    shown = re.findall(r"^\$ python (\S+)", PAGES["recipes.md"], re.M)
    assert len(shown) == 10 and re.findall(r'^--8<-- "(.+)"$', PAGES["recipes.md"], re.M) == shown
