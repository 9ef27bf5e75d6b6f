"""The examples, and the Python in the README and the docs, run as they are written."""

import re
import runpy

import jax
import numpy as np
import pytest

from hlo import hlo_jit
from hlo.passes import pipeline
from tests.frontends.support import ROOT

_PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python\n" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_in_the_docs(page, tmp_path, monkeypatch):
    """The blocks of a page share their names. An excerpt that is not meant to run is fenced as `py`."""
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": "__main__"}
    if "\nimport torch\n" in text:
        pytest.importorskip("torch")
    for block in _PYTHON_BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # so that an error gives the page's line
        exec(compile(padding + block[1], str(page), "exec"), names)


def test_the_manual_lists_the_passes_in_order():
    table = (ROOT / "docs" / "architecture.md").read_text().split("| stage | passes | ensures |")[1].split("\n\n")[0]
    passes = [*pipeline.NORMALIZE, *pipeline.CLEAN_UP, *pipeline.LOOPS, *dict(pipeline.LOWER)]
    assert list(dict.fromkeys(re.findall(r"`([\w-]+)`", table))) == passes


@pytest.mark.slow
def test_the_flax_example_learns_and_follows_jax():
    train = runpy.run_path(str(ROOT / "examples" / "train_flax.py"))["train"]
    ours, theirs = train(hlo_jit), train(jax.jit)
    np.testing.assert_allclose(ours, theirs, rtol=2e-2)
    assert ours[-1] < 0.7 * ours[0]


def test_each_link_of_the_manual_leads_somewhere():
    def headings(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)}

    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
        for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            assert heading in headings(page.parent / (file or page.name)), (page.name, file, heading)
