import argparse
import doctest
import re
import runpy
import subprocess
import sys
from importlib import import_module

import pytest
from support.manual import DOCS, PAGES, ROOT, commands, examples, run_example
from support.ours import losses
from support.rows import picture, ragged_rows

from mlx_vlmtrain import Trainer, load

GUIDES = sorted((DOCS / "guides").glob("*.md"))


def name_of(page):
    return page.name


class Parsed(BaseException):
    """Stops a command once its flags have been read."""


def test_the_python_examples_run(tiny):
    folder, rows = tiny("idefics3"), ragged_rows()
    for code in examples("python.md"):
        run_example(code.replace('"smolvlm"', repr(str(folder))), rows=rows, photo=picture(50, 40))
    base = losses(load(folder), rows).mean()
    assert all(losses(load(adapter_path=f"runs/{name}"), rows).mean() < base for name in ("mine", "high", "by-hand"))
    assert losses(load(adapter_path="runs/low"), rows).mean() != losses(load(adapter_path="runs/high"), rows).mean()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    assert [page for page in pages if f"({page.relative_to(ROOT)})" not in readme.read_text()] == []


@pytest.mark.parametrize("page", [page for page in PAGES if page in GUIDES or commands(page)], ids=name_of)
def test_the_commands_parse(page, monkeypatch):
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(*args):
        parse_args(*args)  # exits on a flag that it does not know
        raise Parsed

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    assert commands(page)
    for name, *arguments in commands(page):
        with pytest.raises(Parsed):
            import_module(f"mlx_vlmtrain.{name}").command(arguments)


def test_the_guides_data_is_read_whole(tiny):
    subprocess.run([sys.executable, ROOT / "scripts/guide_data.py", "data"], check=True)
    (checker,) = examples("guides/learn-from-a-checker.md")
    reward = run_example(checker)["bare_price"]
    assert reward(["8.76", "$8.76", "8.70", ""], ["8.76"] * 4) == [1, 0.8, 0, 0]
    rewarded = {"algorithm": "grpo", "reward_functions": [reward], "max_completion_length": 8}
    boxes = {"box_format": "xyxy"}
    for name, settings, rows in [("tags", {}, (24, 8)), ("prices", rewarded, (24, 8)), ("shapes", boxes, (64, 24))]:
        summary = Trainer(tiny("qwen2_vl"), f"data/{name}", {"prompt": "What is this?", **settings}).check()
        assert (summary.rows, summary.validation_rows) == rows


def test_the_settings_page_is_fresh():
    page = runpy.run_path(str(ROOT / "scripts/settings_page.py"))["page"]()
    assert (DOCS / "settings.md").read_text() == page, "Run python scripts/settings_page.py"


def test_the_worked_example_shows_the_real_arrays(tiny):
    text = (DOCS / "how-it-works.md").read_text().replace("```\n", "\n")
    example = doctest.DocTestParser().get_doctest(text, {"TINY_QWEN2_VL": tiny("qwen2_vl")}, "how-it-works", None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert not failed and attempted > 30
