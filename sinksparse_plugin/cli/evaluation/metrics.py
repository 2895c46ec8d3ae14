"""Distances between two sets of frames."""

from collections.abc import Callable

import numpy as np
import torch

from sparseattn_core.errors import InputError

Metric = Callable[[np.ndarray, np.ndarray], float]


def psnr(frames: np.ndarray, reference: np.ndarray) -> float:
    """Over the whole video, in dB. Equal frames give 100, since JSON has no infinity."""
    return float(-10 * np.log10(max(np.mean(np.square(frames - reference), dtype=np.float64), 1e-10)))


def _by_frame(measure: Callable[[torch.Tensor, torch.Tensor], object]) -> Metric:
    def mean(frames: np.ndarray, reference: np.ndarray) -> float:
        pairs = zip(*(torch.from_numpy(x).permute(0, 3, 1, 2).split(1) for x in (frames, reference)), strict=True)
        with torch.no_grad():
            return float(np.mean([measure(*pair) for pair in pairs]))  # type: ignore[arg-type]

    return mean


def choose_metrics(with_lpips: bool) -> dict[str, Metric]:
    from torchmetrics.functional.image import structural_similarity_index_measure

    metrics = {"psnr": psnr, "ssim": _by_frame(lambda x, y: structural_similarity_index_measure(x, y, data_range=1.0))}
    if with_lpips:
        try:
            from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity

            metrics["lpips"] = _by_frame(LearnedPerceptualImagePatchSimilarity(normalize=True))
        except (ImportError, OSError) as error:
            raise InputError(f"LPIPS needs torchvision and a download of AlexNet's weights: {error}") from None
    return metrics
