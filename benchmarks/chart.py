"""Throughput on realistic data: one panel for each shape, one bar for each system."""

from pathlib import Path
from statistics import median
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.contenders import Contender
from benchmarks.options import ROLLQ
from benchmarks.turns import rates
from benchmarks.workload import SHAPES

COLOURS = {"rollq, durable": "#1b6ac9", "peer, durable": "#5f6b7a", "peer, in memory": "#c3cad4"}
IN_MEMORY = ("trinity-queue", "transferqueue")
# Text stays text, and the same results give the same file.
STYLE = {"font.size": 10, "svg.fonttype": "none", "svg.hashsalt": "rollq"}


def _colour(key: str) -> str:
    system = Contender.parse(key).system
    kind = (
        "rollq, durable" if system in ROLLQ else "peer, in memory" if system in IN_MEMORY else "peer, durable"
    )
    return COLOURS[kind]


@matplotlib.rc_context(STYLE)
def draw(data: dict[str, Any], path: Path) -> None:
    first = next(iter(data.values()))[0]
    alike = {
        key: [one for one in turns if one["distribution"] == first["distribution"]]
        for key, turns in data.items()
    }
    measured = {
        key: {shape: median(rounds) for shape, rounds in rates(turns).items()} for key, turns in alike.items()
    }
    shapes = list(next(iter(measured.values())))

    figure = Figure(figsize=(11, 1.5 + 0.3 * len(measured)), layout="constrained", facecolor="white")
    figure.suptitle("Experiences a second, written and then read (higher is better)", fontweight="bold")
    panels = figure.subplots(1, len(shapes), sharey=True, squeeze=False)[0]
    for panel, shape in zip(panels, shapes, strict=True):
        values = [by_shape[shape] for by_shape in measured.values()]
        bars = panel.barh(
            [Contender.parse(key).label for key in measured], values, 0.7, color=list(map(_colour, measured))
        )
        panel.bar_label(bars, fmt="{:,.0f}", padding=3)
        panel.set_title(f"{shape}: {SHAPES[shape].mean_bytes / 1000:,.0f} KB each", loc="left", fontsize=10)
        panel.set(xticks=[], xlim=(0, 1.3 * max(values)))
        panel.tick_params(length=0)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    legend = [Patch(color=colour, label=kind) for kind, colour in COLOURS.items()]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(path, metadata={"Date": None})
