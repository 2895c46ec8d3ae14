"""Pictures of an evaluation, and of an index."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor


def plot_quality(results: dict[str, Any]) -> Figure:
    """A panel for the texts and one for each task, with a curve for each method against the bytes that it read."""
    panels = [("KL divergence from dense", "divergence", results["texts"])] if results["texts"] else []
    panels += [(f"Accuracy on {task}", "accuracy", rows) for task, rows in results["tasks"].items()]
    figure = Figure(figsize=(4.6 * len(panels) + 1, 4), layout="constrained")
    for axes, (title, measure, rows) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for name in dict.fromkeys(row["method"] for row in rows if row["method"] != "dense"):
            points = sorted(
                (row for row in rows if row["method"] == name), key=lambda row: row["bytes_read_in_16_bits"]
            )
            sizes, means = (np.array([row[key] for row in points]) for key in ("bytes_read_in_16_bits", measure))
            errors = abs(np.array([row[f"{measure}_interval"] for row in points]).T - means)
            axes.errorbar(sizes, means, errors, marker="o", capsize=3, label=name)
        if measure == "accuracy":
            axes.axhline(rows[0]["accuracy"], color="black", linestyle="--", label="dense")
            axes.set(ylim=(-0.03, 1.03), title=f"{title}\n{rows[0]['questions']} questions")
        else:
            scale = "log" if any(row[measure] for row in rows) else "linear"
            axes.set(yscale=scale, ylabel="nats", title=f"{title}\n{rows[0]['tokens']:,} tokens")
        axes.set(xlabel="bytes read, in 16 bits", xlim=(0, None))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.legend()
    figure.suptitle(f"{results['model']}\n{results['context']:,} tokens, with 95% intervals", parse_math=False)
    return figure


def plot_cluster_sizes(sizes: list[Tensor]) -> Figure:
    """From each layer's sizes: their spread over the whole model, and by layer."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    whole, by_layer = figure.subplots(1, 2, width_ratios=[1, 2])
    whole.hist(np.concatenate([x.numpy() for x in sizes]), bins=50, log=True)
    whole.set(xlabel="tokens in a cluster", ylabel="clusters")
    by_layer.boxplot([x.numpy() for x in sizes], positions=range(len(sizes)), whis=(0, 100), manage_ticks=False)
    by_layer.set(xlabel="layer", ylabel="tokens in a cluster")
    return figure


def plot_geometry(moments: Tensor) -> Figure:
    """How much of each head's second moment its leading directions hold."""
    values = np.linalg.eigvalsh(moments.numpy())[..., ::-1].clip(min=1e-30)
    shares = values.cumsum(-1) / values.sum(-1, keepdims=True)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(shares.mean(1), vmin=0, vmax=1, aspect="auto")
    axes.set(xlabel="direction, the largest first", ylabel="layer")
    figure.colorbar(image, label="share of the queries' second moment so far")
    return figure
