"""The README's chart: every H100 case against its fastest peer."""

import statistics
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.runs import TITLES, Runs, in_groups
from latentia.cli.report import ratios_of

# The background is clear, and each of these has a contrast of about 4 to 1 on both white and near-black.
INK, WIN, LOSS = "#768390", "#2f81f7", "#db5c2c"
STYLE: dict[Any, Any] = {
    "font.size": 11,
    "svg.fonttype": "none",
    "svg.hashsalt": "latentia",  # the same results give the same file
    "text.color": INK,
    "axes.labelcolor": INK,
    "xtick.color": INK,
    "ytick.color": INK,
}
TICKS = (0.7, 1, 1.5, 2, 3, 4, 6)


def draw_chart(runs: Runs, path: Path) -> None:
    groups = in_groups([outcome for outcome in runs.h100 if outcome[1].ratio], *TITLES)
    ratios = {group: ratios_of(outcomes) for group, outcomes in groups.items()}
    means = list(map(statistics.geometric_mean, ratios.values()))
    dots = [(ratio, row) for row, own in enumerate(ratios.values()) for ratio in own]
    rows = range(len(means))

    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9, 1.2 + 0.3 * len(means)), layout="constrained")
        axes = figure.subplots()
        axes.set_xscale("log")
        axes.set_xticks(TICKS, [f"{tick}x" for tick in TICKS])
        axes.set_xlim(min(ratio for ratio, _ in dots) / 1.1, max(ratio for ratio, _ in dots) * 1.1)
        axes.set_yticks(rows, [TITLES[group] for group in groups])
        axes.set_ylim(len(means) - 0.5, -0.5)
        axes.minorticks_off()
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        axes.grid(axis="x", color=INK, alpha=0.25)
        axes.set_axisbelow(True)
        axes.axvline(1, color=INK, linewidth=1.5)
        axes.barh(rows, [mean - 1 for mean in means], left=1, height=0.66, color=WIN, alpha=0.3, linewidth=0)
        colours = [WIN if ratio >= 1 else LOSS for ratio, _ in dots]
        axes.scatter([ratio for ratio, _ in dots], [row for _, row in dots], s=24, c=colours, linewidths=0, zorder=3)
        for row, mean in enumerate(means):
            axes.text(1.01, row, f"{mean:.2f}x", transform=axes.get_yaxis_transform(), va="center", weight="bold")
        figure.suptitle("Speed over the best of FlashMLA, FlashAttention-3 and llama.cpp, on an H100", weight="bold")
        figure.supxlabel("A dot is one case, against a recorded time. Bars and figures are geometric means.", size=11)
        figure.savefig(path, transparent=True, metadata={"Date": None})
