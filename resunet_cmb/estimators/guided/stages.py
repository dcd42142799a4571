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

Maps are [batch, y, x] in µK, radians or pixels. Modes are Hartley's, of the same shape.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from resunet_cmb.common.geometry import Flat
from resunet_cmb.estimators.guided.fourier_ops import (
    FourierPlane,
    Interpolator,
    Tensor,
    hartley,
    map_sum,
    turn,
)
from resunet_cmb.estimators.guided.guide import NOISE_ANCHORS, TABLE_SIZE, Guide, table_index

KNOTS = 16
OPENING_FILLS = 4  # rounds of filling the gaps before the stages start
FILLS = 2  # rounds in each stage
MAX_DISTORTION = 0.3  # bounds α and τ, so that a bad step cannot overflow
_EDGE_SCALES = (2.0, 7.0)  # pixels

# Saved weights are corrections to the values below, so changing one changes every saved model.
_DAMPING = 0.5  # the share of Newton's step that an untrained stage takes
_MOMENTUM = 0.1  # of the fields
_B_MEMORY = 0.3  # the share of the last stage's weighted B that is kept, where it is not noise
_OPENING_MOMENTUM, _FILL_MOMENTUM = 0.5, 0.4  # of filling the gaps
_ODDS_REACH = 2.0  # how far a unit weight moves the log odds of keeping an E mode
_LINEAR_REACH = 0.5  # how far it moves the momentum, or B's memory
_GAP_REACH, _EDGE_REACH = 3.0, 6.0  # bring the gates' inputs to order one beside a gap


class Filters(NamedTuple):
    """One stage's filters, or the trained corrections to them. The last three have one a field."""

    fill: Any  # one for each of FILLS: keeps the E modes that continue the map into its gaps
    gradient: Any  # on E, before its gradient is taken
    e_weight: Any
    b_weight: Any
    b_memory: Any
    edge_lensing: Any  # the κ that a mask alone imitates
    step: Any
    pull: Any
    momentum: Any


class State(NamedTuple):
    """What one stage hands to the next."""

    fields: tuple[Tensor, ...]  # the modes of α, κ and τ
    earlier_fields: tuple[Tensor, ...]
    deflection: tuple[Tensor, ...]  # at each source point, in pixels
    undone: tuple[Tensor, ...]  # Q, U and their weight, with the fields taken out
    fill: tuple[Tensor, Tensor]  # Q and U of the filtered E
    earlier_fill: tuple[Tensor, Tensor]
    weighted_b: Tensor


_ROWS = Filters(FILLS, 1, 1, 1, 1, 1, 3, 3, 3)
_GATES, _GATE_INPUTS = 3, 5  # one gate a field; the inputs are those of `_gates`
_NEAR_EDGE_INPUT = 1

# Corrections with which training starts at low noise: short steps, and a long memory.
_CAUTIOUS = Filters(
    fill=-0.8,
    gradient=0.0,
    e_weight=0.0,
    b_weight=0.0,
    b_memory=1.2,
    edge_lensing=0.0,
    step=-1.0,
    pull=-1.4,
    momentum=0.4,
)
_CAUTIOUS_NEAR_EDGES = -0.9


def corrections(layer: keras.Layer, name: str, *shape: int) -> keras.Variable:
    """Add weights that start at zero: one set for all noise levels, and one for each anchor."""
    return layer.add_weight((1 + len(NOISE_ANCHORS), *shape), "zeros", name=name)


def mixed(weights: keras.Variable, guide: Guide) -> Tensor:
    """The corrections for the guide's noise level."""
    return ops.tensordot(guide.conditions, weights, 1)


def knots_to_table(knots: Tensor) -> Tensor:
    """Interpolate linearly from [..., KNOTS] to the guide's tables, up to the Nyquist frequency."""
    position = np.minimum(np.linspace(0, 2**0.25, TABLE_SIZE), 1) * (KNOTS - 1)
    hats = np.maximum(1 - abs(position - np.arange(KNOTS)[:, None]), 0)
    return ops.matmul(knots, hats.astype(np.float32))


def repeat(body: Callable[[Any, Any], Any], count: int, state: Any, *, unroll: bool) -> Any:
    """A loop compiles several times sooner, and its unrolled form has the faster gradient."""
    if not unroll:
        return ops.fori_loop(0, count, body, state)
    for index in range(count):
        state = body(index, state)
    return state


def on_modes(table: Tensor, grid: Flat) -> Tensor:
    return ops.take(table, table_index(grid), axis=-1)


@keras.saving.register_keras_serializable(package="resunet_cmb")
class Stages(keras.layers.Layer):
    """From masked Q, U on a canvas to the modes of α, κ, τ and E.

    Each stage undoes the present α, κ and τ on the data, fills the gaps with E modes, and steps
    along the quadratic gradients that the remaining B and E give.
    """

    def __init__(self, count: int, order: int, pixel: float, **options: Any) -> None:
        """`order` is that of the spline which undoes lensing: 1, or 2 for very low noise."""
        super().__init__(**options)
        self.count, self.order, self.pixel = count, order, pixel
        self.knots = corrections(self, "knots", count, sum(_ROWS), KNOTS)
        self.gates = corrections(self, "gates", count, _GATES, _GATE_INPUTS)
        self.fill_momentum = corrections(self, "fill_momentum", count, FILLS)
        self.opening_knots = corrections(self, "opening_knots", OPENING_FILLS, KNOTS)
        self.opening_momentum = corrections(self, "opening_momentum", OPENING_FILLS)
        self.built = True

    def start_cautiously(self) -> None:
        """Take short steps with a long memory. At low noise the full ones diverge."""
        knots, gates = np.zeros(self.knots.shape), np.zeros(self.gates.shape)
        knots[0] = np.repeat(_CAUTIOUS, _ROWS)[:, None]
        gates[0, ..., _NEAR_EDGE_INPUT] = _CAUTIOUS_NEAR_EDGES
        self.knots.assign(knots)
        self.gates.assign(gates)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "count": self.count,
            "order": self.order,
            "pixel": self.pixel,
        }

    def call(
        self, qu: Tensor, weights: Tensor, guide: Guide, training: bool = False
    ) -> dict[str, Any]:
        """`qu` is [batch, y, x, 2] in µK, and `weights` is that of `Canvas.weights`."""
        plane = FourierPlane(Flat(tuple(qu.shape[1:3]), self.pixel))
        seen, weight, frame = ops.unstack(weights, axis=-1)
        q, u = (part * seen for part in ops.unstack(qu, axis=-1))
        weight_modes, _ = hartley(weight, weight)
        edges = _edge_nearness(weight_modes, plane)
        rotation = _uniform_rotation(q * weight, u * weight, guide, plane)
        q, u = turn(q, u, ops.cos(2 * rotation), -ops.sin(2 * rotation))
        fill = self._opening_fill(q, u, seen, guide, plane, training)
        deconvolve = on_modes(guide.deconvolve, plane.grid)
        q, u = (deconvolve * m for m in hartley(*_blend((q, u), fill, seen)))
        data = Interpolator([(q, u), (weight_modes, weight_modes)], 3, self.order)
        tables = self._filter_tables(guide)
        gates = mixed(self.gates, guide)
        fill_momentum = _FILL_MOMENTUM + mixed(self.fill_momentum, guide)
        share = frame / map_sum(frame)

        def stage(index: Tensor, state: State) -> State:
            filters = _split_rows(on_modes(tables[index], plane.grid))
            q, u, known = state.undone
            fill, earlier_fill = state.fill, state.earlier_fill
            for keep, momentum in zip(filters.fill, ops.unstack(fill_momentum[index]), strict=True):
                ahead = _extrapolate(fill, earlier_fill, momentum)
                e, b = plane.to_eb(*_blend((q, u), ahead, known))
                earlier_fill, fill = fill, plane.e_to_qu(e * keep)
            weighted_b = b * filters.b_weight + state.weighted_b * filters.b_memory
            residual = plane.to_qu(e * filters.e_weight, weighted_b)
            slopes = [
                plane.e_to_qu(e * filters.gradient * k, mirrored=True) for k in plane.wavevector
            ]
            gate = _gates(gates[index], known, edges, fill, slopes, guide)
            gradients = gradients_of(residual, fill, slopes, gate, plane)
            gradients[1] += weight_modes * filters.edge_lensing
            fields = tuple(
                (1 - filters.pull[i]) * now
                + filters.step[i] * gradients[i]
                + filters.momentum[i] * (now - state.earlier_fields[i])
                for i, now in enumerate(state.fields)
            )
            deflection = tuple(d - map_sum(d * share) for d in plane.deflection(fields[1]))
            undone = undo(data, fields, deflection)
            return State(fields, state.fields, deflection, undone, fill, earlier_fill, weighted_b)

        zero = ops.zeros_like(seen)
        nothing = (zero, zero, zero)
        start = State(nothing, nothing, nothing[:2], (*hartley(q, u), weight), fill, fill, zero)
        end = repeat(stage, self.count, start, unroll=training)
        e, _ = plane.to_eb(*_blend(end.undone[:2], end.fill, end.undone[2]))
        e *= on_modes(tables[-1, FILLS - 1], plane.grid)
        kappa = _forward_kappa(end.deflection, plane, self.order)
        return {
            "modes": [end.fields[0], kappa, end.fields[2], e],
            # Its memory of earlier stages puts back the noise that the fit itself absorbed.
            "b": end.weighted_b / on_modes(guide.b_weight[-1], plane.grid),
            "rotation": rotation,
            "context": [*end.deflection, weight, *edges],
        }

    def _opening_fill(
        self, q: Tensor, u: Tensor, seen: Tensor, guide: Guide, plane: FourierPlane, training: bool
    ) -> tuple[Tensor, Tensor]:
        """Continue the map into its gaps, so that the beam can be removed across the edges."""
        knots = knots_to_table(mixed(self.opening_knots, guide))
        keep = ops.sigmoid(guide.e_log_odds[0] + _ODDS_REACH * knots)
        momentum = _OPENING_MOMENTUM + mixed(self.opening_momentum, guide)

        def refill(index: Tensor, fills: Any) -> Any:
            ahead = _extrapolate(fills[0], fills[1], momentum[index])
            e, _ = plane.to_eb(*_blend((q, u), ahead, seen))
            return plane.e_to_qu(e * on_modes(keep[index], plane.grid)), fills[0]

        empty = (ops.zeros_like(q), ops.zeros_like(u))
        return repeat(refill, OPENING_FILLS, (empty, empty), unroll=training)[0]

    def _filter_tables(self, guide: Guide) -> Tensor:
        """Every filter with its correction, [stage, row, ℓ]."""
        tables = knots_to_table(mixed(self.knots, guide))
        learned = Filters(*ops.split(tables, np.cumsum(_ROWS)[:-1].tolist(), axis=1))
        log_odds = guide.e_log_odds[:, None]
        corrected = Filters(
            fill=ops.sigmoid(log_odds + _ODDS_REACH * learned.fill),
            gradient=ops.sigmoid(log_odds) * ops.exp(learned.gradient),
            e_weight=guide.e_weight[:, None] * (1 + learned.e_weight),
            b_weight=guide.b_weight[:, None] * ops.exp(learned.b_weight),
            b_memory=guide.b_memory[:, None] * (_B_MEMORY + _LINEAR_REACH * learned.b_memory),
            edge_lensing=guide.known_modes * learned.edge_lensing,
            step=_DAMPING * guide.error * ops.exp(learned.step),
            pull=_DAMPING * guide.unknown * ops.exp(learned.pull),
            momentum=_MOMENTUM + _LINEAR_REACH * learned.momentum,
        )
        return ops.concatenate(list(corrected), axis=1)


def _split_rows(filters: Tensor) -> Filters:
    rows = iter(ops.unstack(filters))
    return Filters(*([next(rows) for _ in range(n)] if n > 1 else next(rows) for n in _ROWS))


def _extrapolate(now: Any, before: Any, momentum: Tensor) -> list[Tensor]:
    return [a + momentum * (a - b) for a, b in zip(now, before, strict=True)]


def _blend(data: Any, fill: Any, known: Tensor) -> list[Tensor]:
    """The data where they are known, and the fill elsewhere."""
    return [f + known * (d - f) for d, f in zip(data, fill, strict=True)]


def _uniform_rotation(q: Tensor, u: Tensor, guide: Guide, plane: FourierPlane) -> Tensor:
    """Fit the angle that nulls EB: tan 4α = 2 Σ w E B / Σ w (E² - B²).

    Turning the map adds to it exactly, up to ±45°.
    """
    e, b = plane.to_eb(q, u)
    weight = on_modes(guide.rotation_weight, plane.grid)
    return ops.arctan2(map_sum(2 * e * b * weight), map_sum((e * e - b * b) * weight)) / 4


def _edge_nearness(weight_modes: Tensor, plane: FourierPlane) -> list[Tensor]:
    """For each of _EDGE_SCALES, 1 less the weight blurred over that scale."""
    k_squared = (plane.grid.ell * plane.grid.step) ** 2
    blurs = (np.exp(-k_squared * scale**2 / 2).astype(np.float32) for scale in _EDGE_SCALES)
    return [1 - blurred for blurred in hartley(*(weight_modes * blur for blur in blurs))]


def _gates(
    gates: Tensor, known: Tensor, edges: list[Tensor], fill: Any, slopes: Any, guide: Guide
) -> list[Tensor]:
    """Weights on each gradient's pixels: near an edge or a bright spot, a full step overshoots."""
    *_, e_deviation, slope_deviation = ops.unstack(guide.deviations)
    brightness = (fill[0] ** 2 + fill[1] ** 2) / e_deviation**2
    steepness = sum(part**2 for slope in slopes for part in slope) / slope_deviation**2
    loudness = [ops.stop_gradient((x - 1) / (x + 1)) for x in (brightness, steepness)]
    inputs = [_GAP_REACH * (1 - known), *(_EDGE_REACH * edge for edge in edges), *loudness]
    logits = (sum(gates[row, i] * x for i, x in enumerate(inputs)) for row in range(_GATES))
    return [known * (1 + x / (1 + ops.abs(x))) for x in logits]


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
    screening = -(q * rq + u * ru) * gate[2]
    # A uniform τ cannot be told from the amplitude of E.
    screening -= gate[2] * map_sum(screening) / (map_sum(gate[2]) + 1e-6)
    alpha, tau = hartley(2 * (q * ru - u * rq) * gate[0], screening)
    along_y, along_x = ((dq * rq + du * ru) * gate[1] for dq, du in slopes)
    return [alpha, -plane.divergence(along_y, along_x, plane.deflection_per_kappa), tau]


def undo(data: Interpolator, fields: Any, deflection: Any) -> tuple[Tensor, ...]:
    """Return Q, U and their weight with lensing, rotation and screening taken out."""
    alpha, tau = (ops.clip(m, -MAX_DISTORTION, MAX_DISTORTION) for m in hartley(*fields[::2]))
    q, u, known = _unlens(data, deflection)
    return *_unrotate_and_unscreen(q, u, alpha, tau), ops.clip(ops.stop_gradient(known), 0, 1)


def _unlens(data: Interpolator, deflection: Any) -> list[Tensor]:
    """P(x) → P(x - ∇φ), with ∇φ taken at the source point x."""
    return data(-deflection[0], -deflection[1])


def _unrotate_and_unscreen(
    q: Tensor, u: Tensor, alpha: Tensor, tau: Tensor
) -> tuple[Tensor, Tensor]:
    """P → exp(τ - 2iα) P, to second order: exp, cos and sin cost more than the transforms."""
    return turn(q, u, 1 + tau + tau * tau / 2 - 2 * alpha * alpha, -2 * alpha * (1 + tau))


def _forward_kappa(deflection: Any, plane: FourierPlane, order: int) -> Tensor:
    """κ = -∇·d / 2 at the observed point x, where d(x) = d_source(x + d(x)).

    The stages find the deflection at each source point. Two rounds solve that equation.
    """
    at_source = Interpolator([hartley(*deflection)], 2, order)
    guess = [ops.stop_gradient(d) for d in at_source(*deflection)]
    along_y, along_x = at_source(*guess)
    return -0.5 * plane.divergence(along_y, along_x, plane.wavevector)
