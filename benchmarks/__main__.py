"""Rewrites the marked tables of docs/performance.md, and the README's chart, from the files in results/."""

from pathlib import Path

from benchmarks.chart import draw_chart
from benchmarks.runs import Runs
from benchmarks.tables import with_tables

DOCS = Path(__file__).parents[1] / "docs"

if __name__ == "__main__":
    runs, page = Runs.read(), DOCS / "performance.md"
    page.write_text(with_tables(page.read_text(encoding="utf-8"), runs), encoding="utf-8")
    draw_chart(runs, DOCS / "speed.svg")
