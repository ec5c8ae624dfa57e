"""Renders the findings of `teach`, `eval` and `compare` as one HTML page that needs no network and runs no script."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from tripod.evaluation.min_score import Threshold
from tripod.text import printable

MARK = '<meta name="generator" content="tripod report">'
MOST_PICTURES = 200
_MOST_IN_MATRIX = 25
_MOST_CLASSES = 200
_MOST_CHARACTERS = 200
_OTHER_CLASSES = "(all other classes)"
_CHART_WIDTH, _CHART_HEIGHT = 500, 200


@dataclass(frozen=True, slots=True, kw_only=True)
class Matrix:
    """A table of counts, from the cells of `confusion`. `corner` says what its rows and its columns are."""

    title: str
    cells: Sequence[Mapping[str, Any]]
    corner: str = "Class, and what it was taken for"
    by_class: Sequence[Mapping[str, Any]] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Chart:
    """What each `min_score` would do, with a mark at the one that is in use."""

    title: str
    steps: Sequence[Threshold]
    in_use: float | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Picture:
    """An image file to show, with the terms and values that go under it."""

    name: str
    facts: Sequence[tuple[str, str]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Page:
    """All that a report shows. `pictures` are worst first, and only the first `MOST_PICTURES` are drawn."""

    title: str
    summary: Sequence[tuple[str, str]]
    matrices: Sequence[Matrix]
    charts: Sequence[Chart]
    pictures_title: str
    pictures: Sequence[Picture]


def render(page: Page, thumbnails: Sequence[str | None]) -> str:
    """Return the page's HTML. `thumbnails` are base64 JPEGs of its first pictures, with None for any that failed."""
    import jinja2

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"text": _text, "percent": percent}
    return environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8")).render(
        page=page,
        matrices=[_grid(each) for each in page.matrices],
        charts=[_lines(each) for each in page.charts],
        pictures=[*zip(page.pictures, thumbnails, strict=False)],
    )


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def with_interval(share: float, interval: Sequence[float]) -> str:
    return f"{share:.1%} ({interval[0]:.1%} to {interval[1]:.1%})"


def weakest(classes: Sequence[Mapping[str, Any]], most: int) -> list[Mapping[str, Any]]:
    """Return the rows of `by_class` in their own order, or only the weakest of them if there are over `most`."""
    if len(classes) <= most:
        return [*classes]

    def weakness(row: Mapping[str, Any]) -> tuple[bool, float, int]:
        return not row["images"], min(row[key] or 0 for key in ("precision", "recall")), -row["images"]

    return sorted(classes, key=weakness)[:most]


def _text(value: str, most: int = _MOST_CHARACTERS) -> str:
    """Escape what cannot be shown, and shorten long text in the middle, since both ends of a path matter."""
    text = printable(value)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-most // 2 :]}"


def _grid(matrix: Matrix) -> dict[str, Any]:
    """Lay out a matrix. With too many classes, those that have the fewest mistakes share one row and one column."""
    names = [*dict.fromkeys(cell[key] for key in ("actual", "predicted") for cell in matrix.cells)]
    wrong = Counter[str]()
    for cell in matrix.cells:
        if cell["actual"] != cell["predicted"]:
            wrong.update({cell["actual"]: cell["images"], cell["predicted"]: cell["images"]})
    kept = set(sorted(names, key=lambda name: -wrong[name])[:_MOST_IN_MATRIX])
    places = {name: place for place, name in enumerate(name for name in names if name in kept)}
    counts = Counter[tuple[int, int]]()
    for cell in matrix.cells:
        counts[places.get(cell["actual"], len(kept)), places.get(cell["predicted"], len(kept))] += cell["images"]
    shown = [*places, *[_OTHER_CLASSES] * (len(kept) < len(names))]
    rows = [(name, [counts[row, column] for column in range(len(shown))]) for row, name in enumerate(shown)]
    return {"matrix": matrix, "rows": rows, "named": len(kept), "classes": weakest(matrix.by_class, _MOST_CLASSES)}


def _lines(chart: Chart) -> dict[str, Any]:
    """Turn a chart's steps into SVG coordinates. The line of right answers ends where no image is answered."""
    low, high = chart.steps[0].min_score, chart.steps[-1].min_score

    def across(score: float) -> float:
        return round(_CHART_WIDTH * (score - low) / (high - low), 1)

    def points(pairs: Sequence[tuple[float, float]]) -> str:
        return " ".join(f"{across(score)},{_CHART_HEIGHT * (1 - share):.1f}" for score, share in pairs)

    ticks = chart.steps[:: len(chart.steps) // 10]
    return {
        "chart": chart,
        "answered": points([(each.min_score, each.answered) for each in chart.steps]),
        "right": points([(each.min_score, each.right) for each in chart.steps if each.answered]),
        "ticks": [(across(each.min_score), each) for each in ticks],
        "mark": across(chart.in_use) if chart.in_use is not None and low <= chart.in_use <= high else None,
    }
