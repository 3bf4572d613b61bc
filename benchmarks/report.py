"""Results as text and as a plot."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

Column = tuple[int, str, Callable[[dict[str, Any]], float | None]]  # its width, its format and a row's figure

COLOURS = {
    "ours": "#c2410c",
    "ours-compiled": "#fb923c",
    "ours-replayed": "#7c2d12",
    "ours-compiled-replayed": "#9a3412",
    "ours-logits": "#fdba74",
    "ours-fp8_gradients": "#e11d48",
    "ours-fp8": "#881337",
    "torchao": "#475569",
    "backend": "#eab308",
    "eager": "#9ca3af",
    "compile": "#2563eb",
    "compile-logits": "#93c5fd",
    "compile-replayed": "#1e3a8a",
    "loop": "#0e7490",
    "gather": "#a16207",
    "liger": "#059669",
    "liger-all": "#6ee7b7",
    "liger-tuned": "#064e3b",
    "liger-all-tuned": "#14b8a6",
    "ours-liger-layers": "#be123c",
    "cce": "#7c3aed",
    "trl": "#db2777",
    "megatron": "#65a30d",
}


def _heading(result: dict[str, Any]) -> str:
    memory = f" and {result['floor_mib']:.0f} MiB" if "floor_mib" in result else ""
    targets = [
        result.get("target") and f"{result['target']:.2f}x",
        result.get("speed_up") and f"{result['speed_up']:.1f} times as fast as eager",
        result.get("goal"),
    ]
    target = f", target {' '.join(filter(None, targets))}" if any(targets) else ""
    floor = "on the host" if result.get("unit") == "us" else f"floor {result['floor_ms']:.3f} ms{memory}"
    return f"{result['title']}: {floor}{target}"


def table(result: dict[str, Any]) -> str:
    rows = result["contenders"]
    columns: dict[str, Column] = {}
    if result.get("unit") == "us":
        columns["us"] = (9, ".0f", lambda row: 1000 * row["ms"])
        columns["x eager"] = (9, ".2f", lambda row: row["ratio"])
    else:
        columns["ms"] = (9, ".3f", lambda row: row["ms"])
        columns["x floor"] = (9, ".3f", lambda row: row["ratio"])
        columns["peak MiB"] = (10, ".0f", lambda row: row["peak_mib"])
    if "moved_bytes" in result:
        columns["GB/s"] = (7, ".0f", lambda row: result["moved_bytes"] / row["ms"] / 1e6)
        columns["of bandwidth"] = (14, ".0%", lambda row: 1 / row["ratio"])
    if any(row.get("bound_mib") for row in rows.values()):
        columns["bound"] = (7, ".0f", lambda row: row.get("bound_mib"))
    columns["loss error"] = (12, ".1e", lambda row: row["loss_error"])
    columns["gradient error"] = (16, ".1e", lambda row: row["gradient_error"])
    baseline = "eager" if "speed_up" in result else result.get("baseline")
    if "ms" in rows.get(baseline, {}):
        columns["speed-up"] = (10, ".2f", lambda row: rows[baseline]["ms"] / row["ms"])
        columns[f"of {baseline}'s peak"] = (19, ".1%", lambda row: row["peak_mib"] / rows[baseline]["peak_mib"])
    lines = [_heading(result), f"  {'':23}" + "".join(title.rjust(width) for title, (width, _, _) in columns.items())]
    for name, row in rows.items():
        if "skipped" in row:
            lines.append(f"  {name:23}  {row['skipped']}")
            continue
        cells = (
            ("" if get(row) is None else f"{get(row):{form}}").rjust(width) for width, form, get in columns.values()
        )
        lines.append(f"  {name:23}{''.join(cells)}".rstrip())
    return "\n".join(lines)


def _draw(axes: Any, family: str, rows: dict[str, dict[str, Any]]) -> Any:
    """A contender's settings. Those that only trade memory for time are joined, and the others are hollow."""
    colour, places = COLOURS[family], {name: (max(row["peak_mib"], 1), row["ratio"]) for name, row in rows.items()}
    curve = sorted(place for name, place in places.items() if rows[name].get("on_curve", True))
    axes.plot(*zip(*curve, strict=True), color=colour, linewidth=1.2)
    for name, place in places.items():
        # A setting that only buys accuracy would stretch the axes, which do not show what it buys.
        if name != family and (place in curve or place[1] < places.get(family, (0, math.inf))[1]):
            axes.scatter(*place, s=22, edgecolors=colour, facecolors=colour if place in curve else "white", zorder=3)
            side = {"xytext": (-3, -8), "ha": "right"} if family == "ours" else {"xytext": (3, 4)}
            label = name.removeprefix(f"{family}-")
            axes.annotate(label, place, textcoords="offset points", fontsize=7, color=colour, **side)
    style = {"marker": "*", "s": 190, "zorder": 3} if family == "ours" else {"s": 55}
    return axes.scatter(*places.get(family, ([], [])), color=colour, **style)


def plot(results: list[dict[str, Any]], card: str, path: Path) -> None:
    """Time against memory, with a panel for each case and a point for each setting of each contender."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

    size, widest = (5.0, 3) if any(result.get("curve") for result in results) else (2.3, 5)
    columns = min(len(results), widest)
    rows = math.ceil(len(results) / columns)
    figure = Figure(figsize=(max(size * columns, 6), 1 + size * rows), layout="constrained")
    points: dict[str, Any] = {}
    for number, result in enumerate(results, 1):
        axes = figure.add_subplot(rows, columns, number, xscale="log", yscale="log")
        axes.set_title(result["title"], fontsize=10, wrap=True)
        axes.axhline(1, color="black", linewidth=0.8, linestyle=":")
        families: dict[str, dict[str, Any]] = {}
        for name, row in result["contenders"].items():
            if "ms" in row:
                families.setdefault(row.get("family", name), {})[name] = row
        points |= {family: _draw(axes, family, settings) for family, settings in families.items()}
        for axis, steps in ((axes.xaxis, (1, 3)), (axes.yaxis, (1, 1.2, 1.5, 2, 3, 5, 7))):
            axis.set_major_locator(LogLocator(subs=steps))
            axis.set_major_formatter(EngFormatter(sep="") if axis is axes.xaxis else "{x:g}")
            axis.set_minor_formatter(NullFormatter())
        axes.tick_params(labelsize=8)
        axes.margins(0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"peak MiB above the inputs, gradients included ({card})", fontsize=10)
    figure.supylabel("time / floor", fontsize=10)
    figure.legend(points.values(), points, loc="outside upper center", ncols=int(size * columns / 2) + 2, frameon=False)
    figure.savefig(path, dpi=110)
