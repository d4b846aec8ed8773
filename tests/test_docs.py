"""The manual's commands and links. Commands that launch ranks or download a model are only parsed."""

import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest
import typer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def commands(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)).replace("\\\n", "")
    return [
        shlex.split(line, comments=True)[1:] for line in blocks.splitlines() if line.startswith("dsbatch ")
    ]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_its_commands(page, cli, tmp_path):
    for folder in ("examples", "templates"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    for name, *words in commands(page):
        if (name in ("check", "generate") and "--memory" not in words) or "megatron-gpt" in " ".join(words):
            result = cli(name, *words)
            assert result.returncode == 0, result.stdout + result.stderr
        else:
            app = typer.Typer()
            function = name.replace("-", "_")
            app.command()(getattr(import_module(f"dsbatch.cli.{function}"), function))
            assert typer.main.get_command(app).make_context(name, words).params


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert target.exists(), path
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
        ]
