"""The bandwidth of kvferry and its peers, as an SVG."""

from pathlib import Path

from versus.libraries import KVFERRY, MOONCAKE, NIXL
from versus.meter import BANDWIDTH
from versus.peers import PLAIN
from versus.results import Results

#: Middle tones on no background, which light and dark pages both show. The colour-blind can tell them apart.
_INK = "#7b828c"
_COLOURS = {KVFERRY: "#2f81f7", MOONCAKE: "#e08a00", NIXL: "#1fa588"}
_TITLES = {"wire": "Over TCP", "local": "On one host"}
_BAR = 0.27


def draw(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update(
        {
            # Text stays text, and the same results give the same file.
            "svg.fonttype": "none",
            "svg.hashsalt": KVFERRY,
            "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
            "font.size": 9,
            # The reader's font may be wider.
            "figure.constrained_layout.w_pad": 0.15,
            "text.color": _INK,
            "axes.edgecolor": _INK,
            "axes.labelcolor": _INK,
            "xtick.color": _INK,
            "ytick.color": _INK,
        }
    )
    places = results.by_place()
    figure = Figure(figsize=(3 + 3 * len(places), 5.6), layout="constrained")
    panels = figure.subplots(1, len(places), sharey=True, squeeze=False)[0]
    for axes, (place, (reference, *rows)) in zip(panels, places.items(), strict=True):
        rows = [row for row in rows if row.unit == BANDWIDTH]
        for index, name in enumerate(results.versions):
            rates = {y + (index - 1) * _BAR: row[name] for y, row in enumerate(rows) if name in row.samples}
            label = f"{name} {results.versions[name]}"
            axes.barh(list(rates), list(rates.values()), _BAR, color=_COLOURS[name], label=label)
        axes.axvline(reference[PLAIN], color=_INK, linestyle="--", linewidth=1)
        axes.set_title(_TITLES[place], fontweight="bold")
        axes.set_xlabel(f"GB/s\nDashed: {reference.case.lower()}, {reference.cell(PLAIN)}")
        axes.set_yticks(range(len(rows)), [row.case for row in rows])
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.tick_params(axis="y", left=False)
        axes.spines[["top", "right"]].set_visible(False)
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper center", ncols=len(_COLOURS), frameon=False)
    figure.supxlabel(results.machine, fontsize=8)
    nothing = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(path, format="svg", transparent=True, metadata=nothing)
