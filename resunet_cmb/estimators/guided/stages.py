"""The iterative EB estimator, unrolled into stages whose filters are trained.

Each stage takes the present fields θ = (α, κ, τ) and does three things.

1. It undoes them on the data: P′ = exp(τ - 2iα) P(x - ∇φ), the inverse of `common.operators`.
2. It splits P′ into a Wiener-filtered sky S (from E alone) and a residual r = C⁻¹ (E + iB).
3. It steps up the gradient of the log-likelihood, which is each field's quadratic estimator:

       g_α = 2 Im(S* r)      g_τ = -Re(S* r)      g_φ = -∇ · Re(∇S* r)

       θ ← (1 - pull) θ + step × g + momentum (θ - θ_before)

With step = (1/N_L + 1/C_L)⁻¹ and pull = step / C_L that is Newton's step towards the posterior's
peak (Hirata and Seljak 2003, astro-ph/0306354; Carron and Lewis 2017, arXiv:1704.08230). B keeps a
memory of earlier stages, as in approximate message passing (Donoho, Maleki and Montanari 2009).

Maps are [batch, y, x] in µK, radians or pixels. Modes are those of a `FourierPlane`.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from resunet_cmb.common import ops
from resunet_cmb.common.flat_skies import FIELDS
from resunet_cmb.common.ops import Tensor
from resunet_cmb.estimators.guided.guide import Guide
from resunet_cmb.estimators.guided.interpolation import Interpolator
from resunet_cmb.estimators.guided.planes import (
    FourierPlane,
    map_sum,
    plane_of,
    sum_of_products,
    turn,
)
from resunet_cmb.estimators.guided.weights import OPENING_FILLS, Layout, Tuning, by_name

MAX_DISTORTION = 0.3  # bounds α and τ, so that a bad step cannot overflow
_EDGE_SCALES = (2.0, 7.0)  # pixels
_GAP_REACH, _EDGE_REACH = 3.0, 6.0  # bring the gates' inputs to order one beside a gap


class State(NamedTuple):
    """What one stage hands to the next."""

    fields: tuple[Tensor, ...]  # the modes of α, κ and τ
    earlier_fields: tuple[Tensor, ...]
    deflection: tuple[Tensor, ...]  # at each source point, in pixels
    undone: tuple[Tensor, ...]  # Q, U and, if there are gaps, their weight, with the fields out
    fill: tuple[Tensor, ...]  # Q and U of the filtered E
    earlier_fill: tuple[Tensor, ...]
    weighted_b: Tensor


class Staged(NamedTuple):
    modes: list[Tensor]  # of α less its uniform part, κ, τ and E
    b: Tensor
    rotation: Tensor
    context: list[Tensor]  # for a head: the deflection, the weight and its edges


class Passage:
    """One run of the stages, from Q, U [batch, y, x, 2] on a canvas to α, κ, τ, E and B.

    `weights` is that of `Canvas.weights`. If it is None every pixel is seen, and nothing is filled.
    """

    def __init__(
        self,
        qu: Tensor,
        weights: Tensor | None,
        guide: Guide,
        tuning: Tuning,
        layout: Layout,
        *,
        unroll: bool = False,
    ) -> None:
        self.guide, self.tuning, self.layout, self.unroll = guide, tuning, layout, unroll
        self.plane = plane = plane_of(qu, layout.pixel)
        self.has_gaps, self.qu = weights is not None, ops.unstack(qu, axis=-1)
        seen = weight = frame = ops.ones_like(self.qu[0])
        self.edges: list[Tensor] = [ops.zeros_like(seen)] * len(_EDGE_SCALES)
        if self.has_gaps:
            seen, weight, frame = (1 * part for part in ops.unstack(weights, axis=-1))
            (self.weight_modes,) = plane.modes(weight)
            self.edges = _edge_nearness(self.weight_modes, plane)
        self.seen, self.weight, self.share = seen, weight, frame / map_sum(frame)

    def run(self) -> Staged:
        plane, guide = self.plane, self.guide
        q, u = (part * self.seen for part in self.qu)
        if self.layout.beam_floor:
            # A wide beam leaves so little E that the mean, from reionization, would imitate α.
            share = self.seen / ops.maximum(map_sum(self.seen), 1)
            q, u = (part - map_sum(part) * share for part in (q, u))
        rotation = _uniform_rotation(q * self.weight, u * self.weight, guide, plane)
        fill: Any = turn(q, u, ops.cos(2 * rotation), -ops.sin(2 * rotation))
        whole = fill
        if self.has_gaps:
            fill = self._opening_fill(whole)
            whole = _blend(whole, fill, self.seen)
        deconvolve = plane.on_modes(guide.deconvolve)
        modes = [deconvolve * one for one in plane.modes(*whole)]
        undone = plane.maps(*modes)
        if self.has_gaps:
            modes, undone = [*modes, self.weight_modes], (*undone, self.weight)
        order = self.layout.order
        data = Interpolator(plane.fine_maps(*modes, order=order), order)

        still, nothing = (ops.zeros_like(q),) * 2, (ops.zeros_like(modes[0]),) * 3
        start = State(nothing, nothing, still, undone, fill, fill, nothing[0])
        stage = partial(self._stage, data)
        end = ops.repeat_steps(stage, self.layout.stages, start, unroll=self.unroll)
        e, _ = plane.to_eb(*self._filled(end, end.fill))
        e *= plane.on_modes(by_name(self.tuning.filters[-1]).fill[-1])
        kappa = _forward_kappa(end.deflection, plane, order)
        # Its memory of earlier stages puts back the noise that the fit itself absorbed.
        b = end.weighted_b * plane.on_modes(1 / guide.b_weight[-1])
        context = [*end.deflection, self.weight, *self.edges]
        return Staged([end.fields[0], kappa, end.fields[2], e], b, rotation, context)

    def outputs(self, found: Staged) -> dict[str, Tensor]:
        """The maps, after the last filter."""
        shrink = ops.unstack(self.plane.on_modes(self.tuning.shrink))
        modes = (one * factor for one, factor in zip(found.modes, shrink, strict=True))
        maps = dict(zip((*FIELDS, "b"), self.plane.maps(*modes, found.b), strict=True))
        return maps | {"alpha": maps["alpha"] + found.rotation}

    def _opening_fill(self, qu: Any) -> tuple[Tensor, ...]:
        """Continue the map into its gaps, so that the beam can be removed across the edges."""
        plane, tuning = self.plane, self.tuning

        def refill(index: Tensor, fills: Any) -> Any:
            ahead = _extrapolate(fills[0], fills[1], tuning.opening_momentum[index])
            e, _ = plane.to_eb(*_blend(qu, ahead, self.seen))
            return plane.e_to_qu(e * plane.on_modes(tuning.opening_keep[index])), fills[0]

        empty = (ops.zeros_like(self.seen),) * 2
        return ops.repeat_steps(refill, OPENING_FILLS, (empty, empty), unroll=self.unroll)[0]

    def _filled(self, state: State, fill: Any) -> Any:
        return _blend(state.undone[:2], fill, state.undone[2]) if self.has_gaps else state.undone

    def _stage(self, data: Interpolator, index: Tensor, state: State) -> State:
        plane, tuning = self.plane, self.tuning
        filters, on_modes = by_name(tuning.filters[index]), plane.on_modes
        fill, earlier_fill = state.fill, state.earlier_fill
        rounds = list(zip(filters.fill, ops.unstack(tuning.fill_momentum[index]), strict=True))
        for keep, momentum in rounds if self.has_gaps else rounds[-1:]:
            ahead = _extrapolate(fill, earlier_fill, momentum) if self.has_gaps else fill
            e, b = plane.to_eb(*self._filled(state, ahead))
            earlier_fill, fill = fill, plane.e_to_qu(e * on_modes(keep))
        weighted_b = sum_of_products(
            (b, on_modes(filters.b_weight)), (state.weighted_b, on_modes(filters.b_memory))
        )
        residual = plane.to_qu(e * on_modes(filters.e_weight), weighted_b)
        e *= on_modes(filters.gradient)
        slopes = [plane.e_to_qu(e * k, odd=True) for k in plane.wavevector]
        gates = self._gates(tuning.gates[index], state, fill, slopes)
        gradients = gradients_of(residual, fill, slopes, gates, plane)
        if self.has_gaps:
            gradients[1] += self.weight_modes * on_modes(filters.edge_lensing)
        fields = tuple(
            sum_of_products(
                (now, on_modes(1 - filters.pull[i] + filters.momentum[i])),
                (gradients[i], on_modes(filters.step[i])),
                (state.earlier_fields[i], on_modes(-filters.momentum[i])),
            )
            for i, now in enumerate(state.fields)
        )
        deflection = plane.deflection(fields[1])
        if self.has_gaps:
            deflection = tuple(d - map_sum(d * self.share) for d in deflection)
        alpha, tau = plane.maps(*fields[::2])
        undone = undo(data, alpha, tau, deflection)
        return State(fields, state.fields, deflection, undone, fill, earlier_fill, weighted_b)

    def _gates(self, gates: Tensor, state: State, fill: Any, slopes: Any) -> list[Tensor]:
        """Weights on each gradient's pixels: near an edge or a bright spot, a step overshoots."""
        *_, e_deviation, slope_deviation = ops.unstack(self.guide.deviations)
        loudness = [
            _loudness(fill, e_deviation),
            _loudness([*slopes[0], *slopes[1]], slope_deviation),
        ]
        nearness = []
        if self.has_gaps:
            nearness = [_GAP_REACH * (1 - state.undone[2]), *(_EDGE_REACH * x for x in self.edges)]
        inputs, found = [*nearness, *loudness], []
        for row in ops.unstack(gates):
            x = sum_of_products(*zip(inputs, ops.unstack(row)[-len(inputs) :], strict=True))
            x /= 1 + ops.abs(x)
            x += 1
            found.append(x * state.undone[2] if self.has_gaps else x)
        return found


def _loudness(parts: Any, deviation: Tensor) -> Tensor:
    """From -1 where the maps vanish to 1 where they far exceed their usual size."""
    usual = deviation * deviation
    return ops.stop_gradient(1 - 2 * usual / (sum_of_products(*((x, x) for x in parts)) + usual))


def _extrapolate(now: Any, before: Any, momentum: Tensor) -> list[Tensor]:
    return _blend(before, now, -momentum)


def _blend(data: Any, fill: Any, known: Tensor) -> list[Tensor]:
    """The data where they are known, and the fill elsewhere."""
    blended = []
    for one, other in zip(data, fill, strict=True):
        mixed = one - other
        mixed *= known
        mixed += other
        blended.append(mixed)
    return blended


def _uniform_rotation(q: Tensor, u: Tensor, guide: Guide, plane: FourierPlane) -> Tensor:
    """Fit the angle that nulls EB: tan 4α = 2 Σ w E B / Σ w (E² - B²).

    Turning the map adds to it exactly, up to ±45°.
    """
    e, b = plane.to_eb(q, u)
    weight = plane.on_modes(guide.rotation_weight)
    return ops.arctan2(2 * plane.dot(e * weight, b), plane.dot((e - b) * weight, e + b)) / 4


def _edge_nearness(weight_modes: Tensor, plane: FourierPlane) -> list[Tensor]:
    """For each of _EDGE_SCALES, 1 less the weight blurred over that scale."""
    k_squared = (plane.grid.ell * plane.grid.step) ** 2
    blurs = (plane.even(np.exp(-k_squared * scale**2 / 2)) for scale in _EDGE_SCALES)
    return [1 - blurred for blurred in plane.maps(*(weight_modes * blur for blur in blurs))]


def gradients_of(
    residual: Any, fill: Any, slopes: Any, gate: Any, plane: FourierPlane
) -> list[Tensor]:
    """The modes of g_α, g_κ and g_τ: the three quadratic estimators, before normalisation.

    Args:
        residual: Q and U of r.
        fill: Q and U of S.
        slopes: Their derivatives along y and along x, per pixel.
        gate: A weight on each field's pixels.
    """
    (rq, ru), (q, u) = residual, fill
    rotation = sum_of_products((q, ru), (u, rq), sign=-1)
    rotation *= 2 * gate[0]
    dimming = sum_of_products((q, rq), (u, ru))
    # A uniform τ cannot be told from the amplitude of E.
    screening = map_sum(dimming * gate[2]) / (map_sum(gate[2]) + 1e-6) - dimming
    screening *= gate[2]
    alpha, tau = plane.modes(rotation, screening)
    against = -gate[1]
    along_y, along_x = (sum_of_products((dq, rq), (du, ru)) * against for dq, du in slopes)
    return [alpha, plane.divergence(along_y, along_x, plane.deflection_per_kappa), tau]


def undo(data: Interpolator, alpha: Tensor, tau: Tensor, deflection: Any) -> tuple[Tensor, ...]:
    """Return Q, U and any weight with P(x) → exp(τ - 2iα) P(x - ∇φ), for ∇φ at the source x."""
    q, u, *known = data(-deflection[0], -deflection[1])
    weights = (ops.clip(ops.stop_gradient(one), 0, 1) for one in known)
    return *_unrotated_and_unscreened(q, u, alpha, tau), *weights


def _unrotated_and_unscreened(
    q: Tensor, u: Tensor, alpha: Tensor, tau: Tensor
) -> tuple[Tensor, Tensor]:
    """exp(τ - 2iα) P to second order: exp, cos and sin cost more than the transforms."""
    alpha, tau = (ops.clip(one, -MAX_DISTORTION, MAX_DISTORTION) for one in (alpha, tau))
    angle, gain = -2 * alpha, 1 + tau
    cosine = sum_of_products((gain, gain), (angle, angle), sign=-1)
    cosine += 1
    cosine *= 0.5
    return turn(q, u, cosine, angle * gain)


def _forward_kappa(deflection: Any, plane: FourierPlane, order: int) -> Tensor:
    """κ = -∇·d / 2 at the observed point x, where d(x) = d_source(x + d(x)).

    The stages find the deflection at each source point. Two rounds solve that equation.
    """
    at_source = Interpolator(plane.fine_maps(*plane.modes(*deflection), order=order), order)
    guess = [ops.stop_gradient(d) for d in at_source(*deflection)]
    along_y, along_x = at_source(*guess)
    return -0.5 * plane.divergence(along_y, along_x, plane.wavevector)
