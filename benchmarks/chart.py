"""Draws the ratios against peers as one picture."""

import matplotlib.pyplot as plt


def draw(ratios, path):
    rows = sorted((row for row in ratios if row["target"]), key=lambda row: row["ratio"])
    figure, axes = plt.subplots(figsize=(9, 0.3 * len(rows) + 1.2), layout="constrained")
    labels, values = [row["label"] for row in rows], [row["ratio"] for row in rows]
    colours = ["#2e8b57" if row["ratio"] >= row["target"] else "#d9822b" for row in rows]
    bars = axes.barh(labels, [value - 1 for value in values], left=1, color=colours)
    axes.bar_label(bars, [f"{value:,.{2 if value < 10 else 0}f}x" for value in values], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.3, 4 * max(values)), xlabel="times as fast (green met its target, orange missed it)")
    axes.tick_params(axis="y", labelsize=8, length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, dpi=110)
