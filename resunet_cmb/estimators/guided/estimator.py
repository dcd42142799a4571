"""The guided network as an estimator."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from resunet_cmb.common.flat_skies import FIELDS
from resunet_cmb.common.instrument import Curve, Experiment
from resunet_cmb.common.workers import reuse_freed_memory
from resunet_cmb.estimators.guided.aliasing import fit_aliasing, is_point_sampled
from resunet_cmb.estimators.guided.canvas import Canvas
from resunet_cmb.estimators.guided.guide import Guide, long_mode_share, prior_table, table_ell
from resunet_cmb.estimators.guided.mass_sheet import lacks_uniform_kappa, uniform_kappa
from resunet_cmb.estimators.guided.stages import Passage
from resunet_cmb.estimators.guided.weights import Corrections, Layout, Tuning
from resunet_cmb.estimators.interface import Accuracy, Estimate, Gains, Patch
from resunet_cmb.estimators.networks import NetworkEstimator

_LEAST_RECOVERED = 1e-6  # modes with a smaller share of their signal are dropped
_HIGHEST_PEAK = 6.5  # of κ, in its own deviations
_CAUTIONS = (0.5, 1.0)


@dataclass(frozen=True, eq=False, kw_only=True)
class GuidedEstimator(NetworkEstimator):
    layout: Layout
    corrections: Corrections

    @property
    def weights(self) -> list[np.ndarray]:
        if self.network is not None and self.layout.width:
            return list(self.network.get_weights())
        return list(self.corrections)

    def __call__(self, qu: np.ndarray, patch: Patch) -> Estimate:
        reuse_freed_memory()
        canvas, weights, window = _laid_out(patch)
        padded = np.pad(qu.astype(np.float32, copy=False), [*canvas.margins, (0, 0)])
        guide, tuning = _tuned(self, patch.experiment, patch.grid.pixel)

        def on_numpy(tuning: Tuning) -> dict[str, np.ndarray]:
            gaps = None if canvas.periodic and patch.depth is None else weights[None]
            passage = Passage(padded[None], gaps, guide, tuning, self.layout)
            return {name: maps[0] for name, maps in passage.outputs(passage.run()).items()}

        if self.network is None:
            fields = on_numpy(tuning)
        else:
            from resunet_cmb.estimators.compiled import compiled

            inputs = {"qu": padded, "weights": weights, **guide._asdict()}
            fields = compiled(self.network)(inputs, (canvas.shape, id(guide)))
        if self.layout.order > 1:
            # At very low noise the stages run away at the steepest spot of a rare sky.
            for caution in _CAUTIONS:
                if _peak(fields["kappa"], weights) < _HIGHEST_PEAK:
                    break
                fields = on_numpy(tuning.slower_where_steep(caution))
        if is_point_sampled(patch) and canvas.periodic:
            fields = fit_aliasing(fields, padded, patch, self.spectra)
        elif lacks_uniform_kappa(patch):
            more = uniform_kappa(fields["e"][canvas.inside], patch, self.spectra)
            fields["kappa"] = fields["kappa"] + more
        return Estimate(fields, canvas.margins[0][0], window, window)

    def guide(self, experiment: Experiment, pixel: float) -> Guide:
        return self.layout.guide(experiment, self.spectra, pixel)

    def rough_gains(self, patch: Patch) -> Gains:
        """A Wiener estimate keeps C / (C + N) of each mode, so A_ℓ is about the inverse."""
        guide = self.guide(patch.experiment, patch.grid.pixel)
        e_odds = np.exp(guide.e_log_odds[-1].astype(float))
        recovered = [*(1 - guide.unknown[-1].astype(float)), e_odds / (1 + e_odds)]
        ell = table_ell(patch.grid.pixel)
        kept = patch.kept(ell)
        return {
            name: Curve.of(ell, kept * (share > _LEAST_RECOVERED) / share.clip(_LEAST_RECOVERED))
            for name, share in zip(FIELDS, recovered, strict=True)
        }

    def accuracy(self, patch: Patch) -> dict[str, Accuracy]:
        pixel = patch.grid.pixel
        guide, ell = self.guide(patch.experiment, pixel), table_ell(pixel)
        found = {}
        for name, reach in (("alpha", 1), ("kappa", long_mode_share(pixel))):
            recovered = (1 - guide.unknown[-1, FIELDS.index(name)].astype(float)) * reach
            error = prior_table(getattr(self.spectra, name), pixel) * (1 - recovered)
            found[name] = Accuracy(Curve.of(ell, recovered), Curve.of(ell, error))
        return found

    def rotation_noise(self, patch: Patch) -> float:
        level = round(patch.mean_variance(patch.seen) ** 0.5, 1)
        experiment = patch.experiment.with_noise_times(level)
        guide = self.guide(experiment, patch.grid.pixel)
        return float(guide.error[-1, 0, 0] / max(1 - guide.unknown[-1, 0, 0], _LEAST_RECOVERED))


def _peak(kappa: np.ndarray, weights: np.ndarray) -> float:
    best = kappa[weights[..., 1] > weights[..., 1].max() / 2]
    return float(abs(best).max() / (best.std() + 1e-30))


@lru_cache(maxsize=4)
def _laid_out(patch: Patch) -> tuple[Canvas, np.ndarray, np.ndarray]:
    canvas = Canvas.of(patch)
    # The stages apply a weight twice, to the data and to the gradient, so each takes the root.
    weights = canvas.weights(None if patch.depth is None else np.sqrt(np.minimum(patch.depth, 1)))
    return canvas, weights, canvas.window(weights)


@lru_cache(maxsize=8)
def _tuned(
    estimator: GuidedEstimator, experiment: Experiment, pixel: float
) -> tuple[Guide, Tuning]:
    guide = estimator.guide(experiment, pixel)
    return guide, estimator.corrections.applied_to(guide)
