"""From single tokens and answers to means with 95% intervals."""

import math
from typing import Any

import numpy as np

_Z = 1.96
_RUN = 16  # Neighbouring tokens are alike, so the bootstrap draws runs of them.
_LEAST_RUNS = 16
_RESAMPLES = 2000
_STRETCH = 250

Measurement = dict[str, Any]


def share_interval(successes: float, trials: int) -> list[float]:
    """Wilson's, which stays sound at 0 and at 1."""
    centre = (successes + _Z**2 / 2) / (trials + _Z**2)
    half = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4) / (trials + _Z**2)
    return [max(centre - half, 0.0), min(centre + half, 1.0)]


def mean_interval(series: list[list[float]]) -> list[float]:
    size = min(max(sum(map(len, series)) // _LEAST_RUNS, 1), _RUN)
    runs = [values[start : start + size] for values in series for start in range(0, len(values), size)]
    sums, sizes = np.array([list(map(sum, runs)), list(map(len, runs))])
    draws = np.random.default_rng(0).integers(len(runs), size=(_RESAMPLES, len(runs)))
    return np.percentile(sums[draws].sum(1) / sizes[draws].sum(1), [2.5, 97.5]).tolist()


def _reads(measurements: list[Measurement]) -> dict[str, Any]:
    """Over the sparse calls. With none, a method read what dense does."""
    calls = [x["sparse_calls"] for x in measurements]
    shares = {
        name: float(np.average([x[name] for x in measurements], weights=calls)) if sum(calls) else 1.0
        for name in ("rows_read", "bytes_read_in_16_bits")
    }
    shares["prefill_density"] = float(np.mean([x["prefill_density"] for x in measurements]))
    return shares | {"backend": "+".join(sorted({x["backend"] for x in measurements} - {"none"})) or "none"}


def summarise_texts(by_text: dict[str, Measurement]) -> dict[str, Any]:
    divergences = np.array([x["divergences"] for x in by_text.values()])
    agreements = np.array([x["agreements"] for x in by_text.values()])
    stretches = np.array_split(divergences, max(divergences.shape[1] // _STRETCH, 1), axis=1)
    return _reads(list(by_text.values())) | {
        "tokens": divergences.size,
        "divergence": float(divergences.mean()),
        "divergence_interval": mean_interval(divergences.tolist()),
        "divergence_by_text": dict(zip(by_text, divergences.mean(1).tolist(), strict=True)),
        "divergence_by_stretch": [float(stretch.mean()) for stretch in stretches],
        "agreement": float(agreements.mean()),
        "agreement_interval": share_interval(int(agreements.sum()), agreements.size),
    }


def summarise_answers(answers: list[Measurement], dense: list[Measurement]) -> dict[str, Any]:
    """An answer is kept if dense scores above 0 on it, and this method no less."""
    scores = [x["score"] for x in answers]
    kept = [score >= other["score"] for score, other in zip(scores, dense, strict=True) if other["score"] > 0]
    return _reads(answers) | {
        "questions": len(scores),
        "accuracy": sum(scores) / len(scores),
        "accuracy_interval": share_interval(sum(scores), len(scores)),
        "right_when_dense": len(kept),
        "kept": sum(kept),
        "kept_interval": share_interval(sum(kept), len(kept)) if kept else None,
    }
