"""The HTML file of `--report`."""

import asyncio
import shutil

import numpy as np
import pytest
from PIL import Image

from tripod.config import Settings
from tripod.errors import UserError
from tripod.evaluation.confusion import Judged, by_class, confusion, mistakes
from tripod.evaluation.min_score import trade_off
from tripod.evaluation.report import Chart, Matrix, Page
from tripod.jobs.report import check_report, pictures_of, write_report

MARKUP = '"><img src=x onerror="document.title=1">{{ 7*7 }}'


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """3,000 mistakes among 1,000 classes. The pictures are noise, which JPEG compresses worst."""
    folder, labels = tmp_path_factory.mktemp("report"), [f"{number}{MARKUP}" + "x" * 500 for number in range(1000)]
    picture = folder / "<b>noise.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 2, (160, 160, 3), np.uint8) * 255).save(picture)
    judged = [Judged(n % 1000, (n + 1) % 1000, 1 - n / 3000) for n in range(3000)]
    cells = confusion(judged, labels)
    page = Page(
        title=MARKUP,
        summary=[("model", MARKUP)],
        matrices=[Matrix(title="Confusion matrix", cells=cells, by_class=by_class(cells))],
        charts=[Chart(title="What min_score does", steps=trade_off(judged), in_use=0.5)],
        pictures_title="Mistakes",
        pictures=pictures_of(mistakes([str(folder / "gone\udce9.png"), *[str(picture)] * 2999], judged, labels)),
    )
    asyncio.run(write_report(Settings(), folder / "report.html", page))
    return folder / "report.html"


def test_a_report_is_bounded_and_says_what_it_leaves_out(report):
    assert report.stat().st_size < 6_000_000  # The bound that the manual gives.
    for note in ("the worst 200 of 3000", "the weakest 200 of 1000", "(all other classes)", "could not be read"):
        assert note in report.read_text()


@pytest.mark.needs("playwright", "chromium")
def test_a_report_works_offline_and_shows_names_as_text(report):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        no_network = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        page, asked = (
            playwright.chromium.launch(executable_path=shutil.which("chromium"), args=no_network).new_page(),
            [],
        )
        page.on("request", lambda request: asked.append(request.url))
        page.goto(report.as_uri())
        assert page.title() == page.inner_text("h1") == MARKUP
        assert "<b>noise.png" in page.locator("figure").nth(1).inner_text()
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [160] * 199
        assert [url for url in asked if not url.startswith("data:")] == [report.as_uri()]


def test_a_report_replaces_only_a_report(report, tmp_path):
    check_report(report)
    (tmp_path / "mine.html").write_text("<h1>Mine</h1>")
    for name, cause in (("mine.html", "not a report"), ("labels.csv", "ends in .html"), ("no/r.html", "its folder")):
        with pytest.raises(UserError, match=cause):
            check_report(tmp_path / name)
