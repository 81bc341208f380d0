"""The roofline's picture."""

import itertools
from collections.abc import Mapping

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from latentia.roofline.model import Point, Roofs

_MARKERS = "os^Dv<>P*"
_ROOF_STYLES = ("-", "--", ":", "-.")


def draw(device: str, roofs: Roofs, groups: Mapping[str, Mapping[int, Point]]) -> Figure:
    """Each group's points are keyed by their rows of the table, whose numbers label them."""
    figure = Figure(figsize=(11, 6.5), dpi=150, layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", title=device, xlabel="Operations a byte", ylabel="TFLOPS")
    computing = {group: {row: at for row, at in points.items() if at.tflops} for group, points in groups.items()}
    groups = {group: points for group, points in computing.items() if points}  # a copy has no place on these axes
    ridges = {name: roofs.ridge(name) for name in roofs.rates}
    intensities = [*ridges.values(), *(point.flops_per_byte for points in groups.values() for point in points.values())]
    left, right, last_ridge = min(intensities) / 2, max(intensities) * 2, max(ridges.values())
    slope = roofs.memory.per_second / 1e12

    axes.plot([left, last_ridge], [slope * left, slope * last_ridge], "k", label=f"memory, {1e3 * slope:.0f} GB/s")
    for (name, ridge), style in zip(ridges.items(), _ROOF_STYLES, strict=False):
        label = f"{name}, {slope * ridge:.4g} TFLOPS"
        axes.plot([ridge, right], [slope * ridge] * 2, color="dimgrey", linestyle=style, label=label)
    # Ten colours and nine markers, so that no pair comes twice.
    for (group, points), marker in zip(groups.items(), itertools.cycle(_MARKERS)):
        places = [(point.flops_per_byte, point.tflops) for point in points.values()]
        x, y = zip(*places, strict=True)
        axes.scatter(x, y, marker=marker, s=28, alpha=0.85, zorder=3, label=group)
        for number, place in zip(points, places, strict=True):
            axes.annotate(str(number), place, xytext=(5, -5), textcoords="offset points", fontsize=6)

    axes.set_xlim(left, right)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.grid(which="both", alpha=0.2)
    legend = figure.legend(loc="outside right upper", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a group's name is the user's
    return figure
