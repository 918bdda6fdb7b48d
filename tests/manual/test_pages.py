"""The README and docs/ against the files, commands and structs that they name."""

import inspect
import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import msgspec
import pytest
import typer.main
from markdown_it import MarkdownIt

from keepline.bus.connection import DEFAULT_URL
from keepline.cli.main import app
from keepline.client import Session
from keepline.schemas import bodies, requests
from support.messages import session_of
from support.prompts import as_text, assemble, entries

ROOT = Path(__file__).resolve().parents[2]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
COMMANDS = typer.main.get_command(app).commands
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def tokens(page):
    for block in MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8")):
        yield block
        yield from block.children or ()


def links(page):
    return [link for token in tokens(page) if (link := token.attrGet("href") or token.attrGet("src"))]


def anchors(page):
    """As GitHub makes them from headings."""
    found = list(tokens(page))
    titles = [found[at + 1].content for at, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def code(page):
    return [token.content for token in tokens(page) if token.type in ("fence", "code_inline")]


@each_page
@pytest.mark.slow
def test_relative_links_and_anchors_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if "://" not in link and not resolves(link)] == []


def test_the_readme_links_to_every_page():
    assert {ROOT / link.partition("#")[0] for link in links(README)} >= set(PAGES[1:])


def test_the_readme_names_every_extra():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(extras) - set(code(README)) == {"dev"}


@each_page
def test_the_commands_and_flags_on_a_page_exist(page):
    text = "\n".join(code(page)).replace("\\\n", " ")
    for line in re.findall(r"(?:^|-- |assembler )keepline ([a-z][^#\n]*)", text, re.MULTILINE):
        name, *words = line.split()
        command = COMMANDS[name]
        if name == "loadtest" and words:
            command = command.commands[words[0]]
        flags = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
        assert {word for word in words if re.match("--?[a-z]", word)} <= flags, line


def test_every_command_is_listed():
    assert set(COMMANDS) <= {text.split()[0] for text in code(ROOT / "docs/commands.md")}


def test_the_protocol_names_every_field_of_its_verbs():
    shapes = [
        *(
            requests.AssembleRequest,
            requests.AssembleReply,
            requests.Delta,
            requests.ExpandRequest,
            requests.Page,
            requests.Pointer,
        ),
        *(
            requests.SearchRequest,
            requests.SearchReply,
            requests.Hit,
            requests.LoadRequest,
            requests.LoadReply,
            requests.Problem,
        ),
        *(
            requests.StateRequest,
            requests.State,
            requests.PendingCall,
            requests.Rejection,
            requests.Logged,
            bodies.Inherited,
        ),
    ]
    fields = {field.encode_name for shape in shapes for field in msgspec.structs.fields(shape)}
    assert fields <= set(re.findall(r"\w+", " ".join(code(ROOT / "docs/protocol.md"))))


@pytest.mark.slow
@pytest.mark.parametrize("page", [README, ROOT / "docs/client.md"], ids=lambda page: page.name)
def test_the_whole_program_on_a_page_runs_as_written(page, stack):
    program = next(token.content for token in tokens(page) if token.info == "python" and DEFAULT_URL in token.content)
    command = [sys.executable, "-P", "-c", program.replace(DEFAULT_URL, stack.url)]
    assert "Why is the build red?" in subprocess.check_output(command, text=True)


def test_every_method_of_a_session_is_documented_with_its_arguments():
    pages = [ROOT / f"docs/{name}.md" for name in ("client", "teams", "startup")]
    named = set(re.findall(r"\w+", " ".join(text for page in pages for text in code(page))))
    for name, method in inspect.getmembers(Session, inspect.iscoroutinefunction):
        if not name.startswith("_"):
            options = {
                one.name for one in inspect.signature(method).parameters.values() if one.default is not one.empty
            }
            assert {name, *options} - named == set()


def test_the_readme_quotes_a_real_history_and_its_prompt():
    def quotes(block, messages):
        """A line in brackets, or an ellipsis, stands for what is left out. Refs move with the policy."""
        pieces = re.split(r"…|^\(.*\)$|\n(?=\w+: )|\b\d{3} pytest \S+", block, flags=re.MULTILINE)
        pattern = ".*".join(re.escape("".join(piece.split())) for piece in pieces)
        return re.search(pattern, "".join("".join(map(as_text, messages)).split()))

    lines = subprocess.check_output([sys.executable, ROOT / "examples/sample_transcript.py"]).splitlines()
    history = [json.loads(line) for line in lines[:-1]]
    reply = assemble(session_of([(message, {}) for message in history]), 8000, model="gpt-4o")
    before, after = [token.content for token in tokens(README) if token.info == "text"]
    assert quotes(before, history) and quotes(after, entries(reply["request"]))
    assert not quotes(before, entries(reply["request"]))
    assert reply["history_tokens"] == pytest.approx(36_000, rel=0.05)
