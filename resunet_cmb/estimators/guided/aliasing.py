"""The last step on a noiseless, periodic map: fitting the power that its pixels alias.

Lensing carries power past the Nyquist frequency. The stages interpolate the data, and so must take
what the pixels fold back for noise. Without any other noise, that doubles their error.

Here the sky S of their estimate is distorted instead, and sampled as the data d were. About that
model P the data are linear in the change of θ = (α, κ, τ):

    d - P = A δθ + δE,      A δθ = (2i δα - δτ) P + ∇δφ · ∇S(x + ∇φ).

Conjugate gradients find the δθ that minimises (d - P - A δθ)ᵀ N⁻¹ (...) + (θ + δθ)ᵀ C⁻¹ (θ + δθ),
where N is next to nothing for B, and the power of δE for E. Nothing here is trained.
"""

from functools import lru_cache

import numpy as np

from resunet_cmb.common import operators
from resunet_cmb.common.couplings import Couplings
from resunet_cmb.common.flat_skies import DISTORTIONS
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.solver import conjugate_gradients
from resunet_cmb.common.theory import Spectra
from resunet_cmb.estimators.guided.guide import prior_table, table_index
from resunet_cmb.estimators.guided.planes import HalfPlane, turn
from resunet_cmb.estimators.guided.stages import gradients_of
from resunet_cmb.estimators.interface import Patch

_ROUNDS, _ITERATIONS = 2, 50  # more rounds let the longest modes of κ drift
_B_NOISE, _E_NOISE = 1e-10, 2e-9  # µK²: what the linear model misses, and the stages' error in E
_E_DOUBT = 1 / 3  # the power of δE, over that of E
_INVERSIONS = 4  # rounds that move the deflection to the source points
_LEAST_ALIASED = 0.4  # of the model's aliased power. A map with less was smoothed before sampling.

Fields = dict[str, np.ndarray]


def is_point_sampled(patch: Patch) -> bool:
    """Whether nothing but the pixels is said to lie between the sky and the map."""
    return patch.experiment == Experiment(0, 0) and patch.periodic and patch.depth is None


def fit_aliasing(fields: Fields, qu: np.ndarray, patch: Patch, spectra: Spectra) -> Fields:
    """Improve the stages' α, κ, τ and E, each [y, x], on Q and U in µK, [y, x, 2]."""
    filters, uniform = _filters(patch, spectra), fields["alpha"].mean()
    data = operators.rotate(qu[..., 0] + 1j * qu[..., 1], np.array(-uniform))
    found = fields | {"alpha": fields["alpha"] - uniform}
    for round_ in range(_ROUNDS):
        model = _Linearised(found, filters)
        if not round_ and not model.aliased_share(data) > _LEAST_ALIASED:
            return fields
        found |= model.fitted(data)
    return found | {"alpha": found["alpha"] + uniform}


class _Filters:
    """On the modes of a `HalfPlane`."""

    def __init__(self, patch: Patch, spectra: Spectra) -> None:
        grid = patch.grid
        self.plane = plane = HalfPlane(grid)
        curves = np.array([getattr(spectra, name) for name in (*DISTORTIONS, "ee")])
        *priors, ee = np.maximum(prior_table(curves, grid.pixel)[:, table_index(grid)], 1e-30)
        kept, used, area = ee / (ee + _E_NOISE), grid.ell > 0, grid.step**2
        self.wiener = plane.even(kept)
        self.e_weight = plane.even(used * area / (_B_NOISE + _E_DOUBT * ee))
        self.b_weight = plane.even(used * area / _B_NOISE)
        response = abs(Couplings(grid).eb_response(ee * kept, np.full(grid.shape, 1 / _B_NOISE)))
        self.inverse_prior = plane.even(area / np.array(priors))[:, None]
        error = used * grid.resolved / (1 / np.array(priors) + response)
        self.error = plane.even(error / area)[:, None]


_filters = lru_cache(maxsize=2)(_Filters)


class _Linearised:
    """P and A about one estimate. Maps are complex, Q + iU or a pair of fields, [y, x]."""

    def __init__(self, fields: Fields, filters: _Filters) -> None:
        self.fields, self.filters, self.plane = fields, filters, filters.plane
        plane = self.plane
        self.kappa, self.e = plane.modes(fields["kappa"][None], fields["e"][None])
        self.points = np.indices(plane.grid.shape, np.float32)
        self.deflection = np.concatenate(plane.deflection(self.kappa))
        q, u = np.concatenate(plane.e_to_qu(self.e))
        self.source = operators.rotate_and_screen(q, u, fields["alpha"], fields["tau"])
        self.model = self._lensed(self.source)

    def aliased_share(self, data: np.ndarray) -> float:
        """The share of the model's aliased B in the data: 0.8 in point samples, 0.1 if smoothed.

        Half a pixel away along both axes, what one axis aliases has the other sign.
        """
        grid = self.plane.grid
        half_back = np.exp(-0.5j * grid.step * grid.wavevector.sum(0)).astype(np.complex64)
        deflection = operators.smooth(_joined(self.deflection), half_back.conj())
        between = operators.lens(self.source, self.points + 0.5, np.concatenate(_split(deflection)))
        aliased = (self.model - operators.smooth(between, half_back)) / 2
        (_, own), (_, left) = (self.plane.to_eb(*_split(x)) for x in (aliased, data - self.model))
        return 1 + self.plane.dot(left, own).item() / (self.plane.dot(own, own).item() + 1e-30)

    def fitted(self, data: np.ndarray) -> Fields:
        plane, filters, fields = self.plane, self.filters, self.fields
        model, modes = _split(self.model), plane.modes(*_split(self.source))
        slopes = [
            _split(self._lensed(_joined(np.concatenate(plane.maps(*(m * k for m in modes))))))
            for k in plane.wavevector
        ]
        ungated = [np.ones_like(model[0])] * len(DISTORTIONS)

        def effect(change: np.ndarray) -> list[np.ndarray]:
            alpha, tau = plane.maps(*change[::2])
            along_y, along_x = plane.deflection(change[1])
            parts = zip(turn(model[0], model[1], -tau, 2 * alpha), *slopes, strict=True)
            return [turned + dy * along_y + dx * along_x for turned, dy, dx in parts]

        def gradient(residual: list[np.ndarray]) -> np.ndarray:
            e, b = plane.to_eb(*residual)
            weighted = plane.to_qu(e * filters.e_weight, b * filters.b_weight)
            return np.array(gradients_of(weighted, model, slopes, ungated, plane))

        alpha, tau = plane.modes(*_split(self._lensed(fields["alpha"] + 1j * fields["tau"])))
        pull = filters.inverse_prior * np.array([alpha, self.kappa, tau])
        root = np.sqrt(plane.copies)  # so that the solver's sums are those over the whole plane
        change = conjugate_gradients(
            lambda x: gradient(effect(x / root)) * root + filters.inverse_prior * x,
            (gradient(_split(data - self.model)) - pull) * root,
            lambda residual: residual * filters.error,
            tolerance=0,
            max_iterations=_ITERATIONS,
        ).x
        change /= root
        left = data - self.model - _joined(np.concatenate(effect(change)))
        both, left = self._unlensed(_joined(np.concatenate(plane.maps(*change[::2]))), left)
        e = filters.wiener * (self.e + plane.to_eb(*_split(left))[0])
        kappa, e = np.concatenate(plane.maps(self.kappa + change[1], e))
        alpha, tau = fields["alpha"] + both.real, fields["tau"] + both.imag
        return {"alpha": alpha, "kappa": kappa, "tau": tau, "e": e}

    def _lensed(self, maps: np.ndarray) -> np.ndarray:
        return operators.lens(maps, self.points, self.deflection)

    def _unlensed(self, *maps: np.ndarray) -> list[np.ndarray]:
        at_source = self.deflection
        for _ in range(_INVERSIONS):
            moved = operators.lens(_joined(self.deflection), self.points, -at_source)
            at_source = np.concatenate(_split(moved))
        return [operators.lens(one, self.points, -at_source) for one in maps]


def _split(pair: np.ndarray) -> list[np.ndarray]:
    """Two batches of one map, as a plane takes them."""
    return [pair.real[None].copy(), pair.imag[None].copy()]


def _joined(maps: np.ndarray) -> np.ndarray:
    return maps[0] + 1j * maps[1]
