"""The networks' losses."""

from typing import Any

from keras import ops

MSE_WEIGHT, SSIM_WEIGHT = 5.0, 1.0
C1, C2 = 0.01, 0.03


def mse_and_ssim(target: Any, predicted: Any) -> Any:
    """The paper's equations 3 to 5: 5 MSE + (1 - SSIM), with one SSIM over each standardised map.

    SSIM = (2 μ_t μ_p + C1) (2 σ_tp + C2) / ((μ_t² + μ_p² + C1) (σ_t² + σ_p² + C2))
    """
    axes = tuple(range(1, len(predicted.shape)))
    target_mean, predicted_mean = ops.mean(target, axes), ops.mean(predicted, axes)
    mse = ops.mean(ops.square(target - predicted), axes)
    covariance = ops.mean(target * predicted, axes) - target_mean * predicted_mean
    luminance = (2 * target_mean * predicted_mean + C1) / (target_mean**2 + predicted_mean**2 + C1)
    structure = (2 * covariance + C2) / (ops.var(target, axes) + ops.var(predicted, axes) + C2)
    return MSE_WEIGHT * mse + SSIM_WEIGHT * (1 - luminance * structure)


def log_error_ratio(target: Any, predicted: Any) -> Any:
    """Ours, for foregrounds: ln of a tile's squared error over that of the exact fill.

    `target` is [n, pixel, 1 + TILE²]: that fill's error, and its response to what is `predicted`.
    """
    errors, responses = target[..., 0], target[..., 1:]
    changes = ops.einsum("npq,nq->np", responses, ops.reshape(predicted, (-1, responses.shape[-1])))
    found, given = (ops.sum(x**2, axis=1) for x in (errors - changes, errors))
    return ops.log((found + 1e-12) / (given + 1e-12))
