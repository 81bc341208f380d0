"""Rewrites the docs' marked tables and their charts, from the files in results/."""

from pathlib import Path

from benchmarks.chart import draw_chart
from benchmarks.divisions_chart import draw_divisions
from benchmarks.runs import Runs
from benchmarks.tables import with_some_tables, with_tables

DOCS = Path(__file__).parents[1] / "docs"

if __name__ == "__main__":
    runs = Runs.read()
    for page, rewrite in ((DOCS / "performance.md", with_tables), (DOCS / "dual_path.md", with_some_tables)):
        page.write_text(rewrite(page.read_text(encoding="utf-8"), runs), encoding="utf-8")
    draw_chart(runs, DOCS / "speed.svg")
    draw_divisions(runs, DOCS / "dual_path_share.svg")
