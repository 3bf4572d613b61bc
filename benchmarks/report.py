"""Results as text and as a plot."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

COLOURS = {
    "ours": "#c2410c",
    "ours-compiled": "#fb923c",
    "ours-replayed": "#7c2d12",
    "ours-compiled-replayed": "#9a3412",
    "ours-logits": "#fdba74",
    "backend": "#eab308",
    "eager": "#9ca3af",
    "compile": "#2563eb",
    "compile-logits": "#93c5fd",
    "compile-replayed": "#1e3a8a",
    "loop": "#0e7490",
    "liger": "#059669",
    "liger-all": "#6ee7b7",
    "liger-tuned": "#064e3b",
    "liger-all-tuned": "#14b8a6",
    "ours-liger-layers": "#be123c",
    "cce": "#7c3aed",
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
    return f"{result['title']}: floor {result['floor_ms']:.3f} ms{memory}{target}"


def table(result: dict[str, Any]) -> str:
    rows = result["contenders"]
    # Each column's width, format and figure.
    columns: dict[str, tuple[int, str, Callable[[dict[str, Any]], float | None]]] = {
        "ms": (9, ".3f", lambda row: row["ms"]),
        "x floor": (9, ".3f", lambda row: row["ratio"]),
        "peak MiB": (10, ".0f", lambda row: row["peak_mib"]),
        "loss error": (12, ".1e", lambda row: row["loss_error"]),
        "gradient error": (16, ".1e", lambda row: row["gradient_error"]),
    }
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


def plot(results: list[dict[str, Any]], card: str, path: Path) -> None:
    """Time against memory, with a panel for each case and a point for each contender."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

    columns = min(len(results), 5)
    rows = math.ceil(len(results) / columns)
    figure = Figure(figsize=(max(2.3 * columns, 6), 1 + 2.3 * rows), layout="constrained")
    points = {}
    for number, result in enumerate(results, 1):
        axes = figure.add_subplot(rows, columns, number, xscale="log", yscale="log")
        axes.set_title(result["title"], fontsize=10, wrap=True)
        axes.axhline(1, color="black", linewidth=0.8, linestyle=":")
        for name, row in result["contenders"].items():
            if "ms" in row:
                style = {"marker": "*", "s": 190, "zorder": 3} if name == "ours" else {"s": 55}
                points[name] = axes.scatter(max(row["peak_mib"], 1), row["ratio"], color=COLOURS[name], **style)
        for axis, steps in ((axes.xaxis, (1, 3)), (axes.yaxis, (1, 1.5, 2, 3, 5, 7))):
            axis.set_major_locator(LogLocator(subs=steps))
            axis.set_major_formatter(EngFormatter(sep="") if axis is axes.xaxis else "{x:g}")
            axis.set_minor_formatter(NullFormatter())
        axes.tick_params(labelsize=8)
        axes.margins(0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"peak MiB above the inputs, gradients included ({card})", fontsize=10)
    figure.supylabel("time / floor", fontsize=10)
    figure.legend(points.values(), points, loc="outside upper center", ncols=columns + 2, frameon=False)
    figure.savefig(path, dpi=110)
