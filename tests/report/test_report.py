"""Tests the HTML report: its content, its escaping of names, and its table in a real browser."""

import base64
import html
import json
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from named_runs import AWKWARD, random_inputs, run_on, without_counts

import sparsecal
from sparsecal._cli import run_cli
from sparsecal._report.pages import page
from sparsecal._run.result import run_of

EXAMPLE = Path(__file__).parents[2] / "calibration_data" / "example"
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


class Parsed(HTMLParser):
    """The tags, the attributes and the text of an HTML page."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data

    def pictures(self):
        """Return the text in each embedded SVG, which also shows that the SVG is well-formed."""
        prefix = "data:image/svg+xml;base64,"
        sources = [value for key, value in self.attributes if key in ("src", "href")]
        assert all(source.startswith(prefix) for source in sources)
        svgs = (base64.b64decode(source.removeprefix(prefix)) for source in sources)
        return ["".join(ElementTree.fromstring(svg).itertext()) for svg in svgs]


def test_the_report_leads_with_the_facts_and_needs_no_network(tmp_path, capsys):
    path = tmp_path / "new" / "report.html"
    assert run_cli(["report", str(EXAMPLE), "-o", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"file": str(path)}
    source, result = path.read_text(encoding="utf-8"), sparsecal.load(EXAMPLE)

    head = Parsed(source[: source.index("<img")]).text
    for fact in (
        result.model,
        "bundled calibration text",
        f"target 0.5, achieved {result.achieved_sparsity:.3f}",
        "211 of 211 layers",
        f"perplexity {result.evaluation.perplexity:.2f}",
    ):
        assert fact in head
    parsed = Parsed(source)
    assert len(parsed.pictures()) == 7
    assert all(name in parsed.text for name in [*result.thresholds(), "int8_scale", "p99_99"])
    assert not re.search(r"https?:|url\(|@import", source)


def test_warnings_come_before_the_plots():
    inputs = {"ties": torch.ones(4, 8), "broken": torch.tensor([[torch.nan] + [1.0] * 7])}
    source = page(run_of(run_on(inputs, names=[*inputs, "idle"])))
    head = Parsed(source[: source.index("<img")]).text
    for warning in ("ties or too few values put", "non-finite", "unobserved", "too little data"):
        assert warning in head


def test_names_stay_text_in_the_page_its_plots_and_a_notebook():
    result = run_on(random_inputs(AWKWARD, rows=1))
    object.__setattr__(run_of(result).settings, "model", "</title><script>alert(1)</script>")
    report, display = Parsed(page(run_of(result))), Parsed(result._repr_html_())
    assert (report.tags.count("script"), display.tags.count("script")) == (1, 0)
    for parsed in (report, display):
        assert "onerror" not in dict(parsed.attributes)
        assert result.model in parsed.text
    for text in (report.text, display.text, report.pictures()[0]):
        assert all(name in text for name in AWKWARD if name.isprintable())


@pytest.mark.parametrize(
    ("make", "pictures", "reason"),
    [
        (lambda: without_counts({"a": 0.5, "b": 0.25}, {"a": 4.0}), 2, "not the counts"),
        (lambda: without_counts({"a": 0.5}, {}), 1, "not the counts"),
        (lambda: run_on({"a": torch.zeros(4, 8)}), 5, "no threshold is above zero"),
        (lambda: run_on(names=["a"]), 0, "no layer saw any input"),
    ],
)
def test_a_run_that_lacks_something_gets_the_plots_it_can_have(make, pictures, reason):
    result = make()
    parsed = Parsed(page(run_of(result)))
    assert len(parsed.pictures()) == pictures
    assert reason in parsed.text
    assert "coverage" in result._repr_html_()


def test_the_report_replaces_only_a_page(tmp_path):
    (tmp_path / "thresholds.json").write_text("{}")
    assert run_cli(["report", str(EXAMPLE), "-o", str(tmp_path / "thresholds.json")]) == 2
    assert (tmp_path / "thresholds.json").read_text() == "{}"


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_the_table_sorts_and_filters_in_a_browser(tmp_path):
    maxima = {"fc10": 9.0, "fc2": 100.0, "out": 1e-3}
    inputs = {name: torch.full((4, 8), value) for name, value in maxima.items()}
    user = """<script>onload = () => {
      const names = () => [...document.querySelectorAll("#layers tbody tr")]
        .filter((row) => row.offsetHeight).map((row) => row.cells[1].textContent).join(" ");
      const press = (label) => {
        [...document.querySelectorAll("button")].find((b) => b.textContent == label).click();
        return names();
      };
      const seen = [press("max"), press("max"), press("name"), press("#")];
      const filter = document.querySelector("#filter");
      filter.value = "FC";
      filter.dispatchEvent(new Event("input"));
      const drawn = [...document.images].every((image) => image.naturalWidth);
      const fits = document.documentElement.scrollWidth <= innerWidth;
      document.title = JSON.stringify([...seen, names(), drawn, fits]);
    }</script>"""
    path = tmp_path / "report.html"
    path.write_text(page(run_of(run_on(inputs, names=["idle", *inputs]))) + user, encoding="utf-8")
    flags = ["--headless", "--no-sandbox", "--window-size=500,800", f"--user-data-dir={tmp_path}/b"]
    command = [BROWSER, *flags, "--disable-background-networking", "--dump-dom", path.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert json.loads(html.unescape(re.search("<title>(.*)</title>", dom)[1])) == [
        "out fc10 fc2 idle",
        "fc2 fc10 out idle",
        "fc2 fc10 idle out",
        "idle fc10 fc2 out",
        "fc10 fc2",
        True,
        True,
    ]
