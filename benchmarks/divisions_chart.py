"""The plot of docs/dual_path.md: each swept case's time against the share of its keys that is expanded."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.chart import INK, LOSS, STYLE, WIN
from benchmarks.runs import Division, Runs, by_case


def _draw_case(axes: Axes, divisions: list[Division]) -> None:
    points = sorted((each.share, each.us) for each in divisions if each.us and each.kind in ("swept", "planned"))
    axes.plot(*zip(*points, strict=True), color=WIN, marker="o", markersize=5)
    axes.set_title(divisions[0].case)
    axes.set_xlim(-0.05, 1.05)
    axes.set_ylim(0, 1.1 * max(us for _, us in points))
    axes.set_xticks((0, 0.25, 0.5, 0.75, 1))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.grid(color=INK, alpha=0.25)
    for share, us in ((each.share, each.us) for each in divisions if each.us and each.kind == "planned"):
        mark = axes.scatter(share, us, s=170, facecolors="none", edgecolors=LOSS, linewidths=2, zorder=3)
        axes.legend([mark], [f"The planner's choice: {share:.0%}, {us:.0f} us"], loc="lower left", frameon=False)


def draw_divisions(runs: Runs, path: Path) -> None:
    swept = [own for own in by_case(runs.h100_divisions).values() if any(each.kind == "swept" for each in own)]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9, 3.6), layout="constrained")
        for column, divisions in enumerate(swept, start=1):
            _draw_case(figure.add_subplot(1, len(swept), column), divisions)
        if not swept:
            figure.text(0.5, 0.5, "Not measured", ha="center")
        figure.suptitle("dual_path_mla on an H100", weight="bold")
        figure.supxlabel("Share expanded, of the prefix or of each request's keys", size=11)
        figure.supylabel("Time of a call, us", size=11)
        figure.savefig(path, transparent=True, metadata={"Date": None})
