import doctest
import re

import pytest
from support.manual import DOCS, examples, run_example
from support.ours import losses
from support.rows import picture, ragged_rows

from mlx_vlmtrain import load


def test_the_training_examples_run(tiny):
    folder, rows = tiny("idefics3"), ragged_rows()
    for code in examples("training.md"):
        run_example(code.replace('"smolvlm"', repr(str(folder))), rows=rows, photo=picture(50, 40))
    base = losses(load(folder), rows).mean()
    assert all(losses(load(adapter_path=f"runs/{name}"), rows).mean() < base for name in ("mine", "by-hand"))


@pytest.mark.parametrize("page", [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_worked_example_shows_the_real_arrays(tiny):
    text = (DOCS / "how-it-works.md").read_text().replace("```\n", "\n")
    example = doctest.DocTestParser().get_doctest(text, {"TINY_QWEN2_VL": tiny("qwen2_vl")}, "how-it-works", None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert not failed and attempted > 30
