"""Results as text and as a plot."""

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
    "cce": "#7c3aed",
    "megatron": "#65a30d",
}


def table(result: dict[str, Any]) -> str:
    target = "" if result.get("target") is None else f", target {result['target']:.2f}x"
    if "speed_up" in result:
        target = f", target {result['speed_up']:.1f} times as fast as eager"
    eager_ms = result["contenders"].get("eager", {}).get("ms") if "speed_up" in result else None
    memory = f" and {result['floor_mib']:.0f} MiB" if "floor_mib" in result else ""
    lines = [
        f"{result['title']}: floor {result['floor_ms']:.3f} ms{memory}{target}",
        f"  {'':23}{'ms':>9}{'x floor':>9}{'peak MiB':>10}{'loss error':>12}{'gradient error':>16}"
        + (f"{'speed-up':>10}" if eager_ms else ""),
    ]
    for name, row in result["contenders"].items():
        if "skipped" in row:
            lines.append(f"  {name:23}  {row['skipped']}")
            continue
        gradient = "" if row["gradient_error"] is None else f"{row['gradient_error']:.1e}"
        figures = f"{row['ms']:9.3f}{row['ratio']:9.3f}{row['peak_mib']:10.0f}{row['loss_error']:12.1e}{gradient:>16}"
        lines.append(f"  {name:23}{figures}" + (f"{eager_ms / row['ms']:10.2f}" if eager_ms else ""))
    return "\n".join(lines)


def plot(results: list[dict[str, Any]], card: str, path: Path) -> None:
    """One row of bars for each case: time on the left, memory on the right."""
    from matplotlib.figure import Figure

    names = [name for name in COLOURS if any("ms" in result["contenders"].get(name, {}) for result in results)]
    figure = Figure(figsize=(11, 1.4 + len(results) * (0.2 + 0.17 * len(names))), layout="constrained")
    time, memory = figure.subplots(1, 2, sharey=True)
    height = 0.85 / max(len(names), 1)
    for slot, name in enumerate(names):
        rows = {y: r["contenders"][name] for y, r in enumerate(results) if "ms" in r["contenders"].get(name, {})}
        places = [y + (slot - (len(names) - 1) / 2) * height for y in rows]
        for axes, key, style in ((time, "ratio", "%.2f"), (memory, "peak_mib", "%.0f")):
            bars = axes.barh(places, [row[key] for row in rows.values()], height, color=COLOURS[name], label=name)
            axes.bar_label(bars, fmt=style, padding=2, fontsize=8)
    time.axvline(1, color="black", linewidth=0.8, linestyle=":")
    time.set_yticks(range(len(results)), [result["title"] for result in results])
    time.invert_yaxis()
    time.set_xlabel("time, as a multiple of the floor")
    memory.set_xlabel("peak MiB above the inputs, gradients included")
    for axes in (time, memory):
        axes.margins(x=0.1, y=0.02)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *time.get_legend_handles_labels(), loc="outside upper center", ncols=len(names), title=card, frameon=False
    )
    figure.savefig(path, dpi=110)
