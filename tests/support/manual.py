"""Finds the manual's pages and their examples, so that tests can run them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def examples(page, language="python"):
    """Returns the code blocks of a page, which is named from docs/, as in "guides/find-objects.md"."""
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def commands(page):
    """Returns the name and the arguments of each of this project's commands in a page's shell examples."""
    lines = "".join(examples(page, "sh")).replace("\\\n", " ")
    found = re.findall(r"(?:mlx-vlmtrain |-m mlx_vlmtrain\.)(.*)", lines)
    return [shlex.split(line, comments=True) for line in found]


def run_example(code, **given):
    exec(code, given)
    return given
