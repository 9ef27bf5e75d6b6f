"""The HTML report, in a real browser."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp
import pytest

import hlo
from hlo.frontends.report.units import bytes_text
from tests.tools.reported import (
    HIDDEN_LINE,
    LAYER_SHAPES,
    MARKUP,
    STACKED_SHAPES,
    f32,
    layers,
    on_host,
    stacked,
    with_markup,
)

webdriver = pytest.importorskip("selenium.webdriver")
Chrome = webdriver.Chrome

_FLAGS = (
    "--headless",
    "--window-size=1440,900",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)


@pytest.fixture(scope="module")
def browser() -> Iterator[Chrome]:
    """Headless, and with no network."""
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on the path (Debian: chromium, chromium-driver)")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in (*_FLAGS, *["--no-sandbox"] * (os.geteuid() == 0)):  # It has no sandbox for root.
        options.add_argument(flag)
    with Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


class Page:
    def __init__(self, browser: Chrome, path: Path) -> None:
        self.browser = browser
        browser.get(path.absolute().as_uri())

    def all(self, selector: str) -> list:
        return self.browser.find_elements("css selector", selector)

    def text(self, selector: str) -> str:
        return "\n".join(element.text for element in self.all(selector))

    def open(self, tab: str) -> None:
        next(button for button in self.all("nav button") if button.text == tab).click()


def test_the_page_leads_from_a_kernel_to_its_source(browser: Chrome, tmp_path: Path) -> None:
    report = hlo.explain(layers, backend="triton", mode="fast-compile")(*LAYER_SHAPES)
    report.save_html(tmp_path / "report.html")
    page = Page(browser, tmp_path / "report.html")
    assert len(page.all(".kernels tbody tr")) == len(report.kernels)
    assert page.text(".source .marked").endswith("jnp.tanh(x @ first)  # <b>large</b> </script>")
    assert "@triton.jit" in page.text(".generated")
    page.all(".source .marked")[0].click()
    assert " tanh(" in page.text(".hlo .chosen")

    page.all("input")[0].send_keys(f"reported.py:{HIDDEN_LINE + 1}")
    page.all(".kernels tbody tr:not([hidden])")[0].click()
    assert page.text(".source .marked").endswith("return hidden @ second")

    page.open("Graph")
    assert len(page.all(".node.matmul")) == 2 and page.all(".edge.chosen")
    page.all(".node.matmul")[0].click()
    assert "jnp.tanh" in page.text(".source .marked")

    page.open("Passes")
    next(row for row in page.all(".passes tbody tr") if "priority-fusion" in row.text).click()
    assert " fusion(" in page.text(".added")

    page.open("Memory")
    assert "at the peak" in page.text(".live h2") and "f32[2048,4096]" in page.text(".live tbody")

    page.open("Findings")
    assert report.notes[0].reason in page.text("main")
    assert browser.get_log("browser") == []  # no script error, and no attempt to load anything


def test_the_page_shows_names_as_text(browser: Chrome, opt) -> None:
    assert opt(with_markup(MARKUP), "--stage=html", "-o", "report.html").status == 0
    page = Page(browser, Path("report.html"))
    assert page.text(".source .file") == MARKUP
    for tab in ("Kernels", "Graph", "Passes", "Memory", "Findings"):
        page.open(tab)
        assert not page.all("img")
    assert browser.get_log("browser") == []


@pytest.mark.parametrize(("function", "parts"), [(lambda x: x, 0), (lambda x: jnp.tanh(on_host(x + 1)), 2)])
def test_the_page_takes_any_number_of_parts(browser: Chrome, tmp_path: Path, function, parts: int) -> None:
    explained = hlo.explain(function, backend="triton")(f32(8))
    explained.save_html(tmp_path / "report.html")
    page = Page(browser, tmp_path / "report.html")
    for button in page.all("nav button"):
        button.click()
    assert ("pure_callback" in page.text("main")) == ("pure_callback" in str(explained)) == bool(parts)
    if parts:
        page.open("Passes")
    passes = page.all(".passes tbody tr")
    assert len({row.text.split(":")[0] for row in passes}) == parts
    assert browser.get_log("browser") == []


def test_the_page_and_the_print_have_one_table(browser: Chrome, tmp_path: Path) -> None:
    report = hlo.explain(stacked, backend="triton", mode="fast-compile")(*STACKED_SHAPES)
    report.save_html(tmp_path / "report.html")
    page = Page(browser, tmp_path / "report.html")
    printed = str(report).split("\n\n")[1].splitlines()[2:]
    assert [row.text.split()[1:] for row in page.all(".kernels tbody tr")] == [row.split() for row in printed]
    assert "jnp.tanh(x @ w)" in page.text(".source .marked")

    line = report.kernels[-1].sources[0].line
    for query, count in [
        (f"reported.py:{line} matmul_kernel_pack", 1),
        (f"reported.py:{line // 10}", 0),
        ("layer7 copy", 1),
    ]:
        page.all("input")[0].clear()
        page.all("input")[0].send_keys(query)
        assert len(page.all(".kernels tbody tr:not([hidden])")) == count

    page.open("Graph")
    assert page.all("#arrow") and all(edge.get_dom_attribute("marker-end") for edge in page.all(".edge"))


def test_a_product_of_several_launches_opens_at_the_product(browser: Chrome, tmp_path: Path) -> None:
    report = hlo.explain(jnp.dot, backend="triton", mode="fast-compile")(f32(64, 1 << 16), f32(1 << 16, 64))
    report.save_html(tmp_path / "report.html")
    page = Page(browser, tmp_path / "report.html")
    page.open("Graph")
    page.all(".node")[0].click()
    assert len(report.kernels) > 1 and "tl.dot(" in page.text(".generated")


def test_the_page_shows_the_whole_of_a_cut_function(browser: Chrome, tmp_path: Path) -> None:
    def cut(x, first, second):
        return layers(on_host(x + 1), first, second)

    report = hlo.explain(cut, backend="triton", mode="fast-compile")(*LAYER_SHAPES)
    report.save_html(tmp_path / "report.html")
    page = Page(browser, tmp_path / "report.html")
    assert "matmul" in page.text(".kernels tr.chosen")
    page.open("Memory")
    assert page.text(".live h2").startswith(f"{bytes_text(report.peak_bytes)} live at the peak")
