"""The iterative EB estimator, unrolled into stages whose filters are trained."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from resunet_cmb.common.flat_sky import Grid
from resunet_cmb.networks.fourier_ops import Geometry, Interpolator, Tensor, hartley, map_sum, turn
from resunet_cmb.networks.guide import NOISE_ANCHORS, TABLE_SIZE, Guide, table_index

KNOTS = 16
OPENING_FILLS = 4  # rounds of filling the gaps before the stages start
FILLS = 2  # rounds in each stage
MAX_DISTORTION = 0.3  # bounds α and τ, so that a bad step cannot overflow
_EDGE_SCALES = (2.0, 7.0)  # pixels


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
_GATES, _GATE_INPUTS = 3, 5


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


def on_modes(table: Tensor, grid: Grid) -> Tensor:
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
        changes = Filters(-0.8, 0.0, 0.0, 0.0, 1.2, 0.0, -1.0, -1.4, 0.4)
        knots, gates = np.zeros(self.knots.shape), np.zeros(self.gates.shape)
        knots[0] = np.repeat(changes, _ROWS)[:, None]
        gates[0, ..., 1] = -0.9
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
        geometry = Geometry(Grid(tuple(qu.shape[1:3]), self.pixel))
        seen, weight, frame = ops.unstack(weights, axis=-1)
        q, u = (part * seen for part in ops.unstack(qu, axis=-1))
        weight_modes, _ = hartley(weight, weight)
        edges = _edge_nearness(weight_modes, geometry)
        rotation = _uniform_rotation(q * weight, u * weight, guide, geometry)
        q, u = turn(q, u, ops.cos(2 * rotation), -ops.sin(2 * rotation))
        fill = self._opening_fill(q, u, seen, guide, geometry, training)
        deconvolve = on_modes(guide.deconvolve, geometry.grid)
        q, u = (deconvolve * m for m in hartley(*_blend((q, u), fill, seen)))
        data = Interpolator([(q, u), (weight_modes, weight_modes)], 3, self.order)
        tables = self._filter_tables(guide)
        gates, fill_momentum = mixed(self.gates, guide), 0.4 + mixed(self.fill_momentum, guide)
        share = frame / map_sum(frame)

        def stage(index: Tensor, state: State) -> State:
            filters = _split_rows(on_modes(tables[index], geometry.grid))
            q, u, known = state.undone
            fill, earlier_fill = state.fill, state.earlier_fill
            for keep, momentum in zip(filters.fill, ops.unstack(fill_momentum[index]), strict=True):
                ahead = _extrapolate(fill, earlier_fill, momentum)
                e, b = geometry.to_eb(*_blend((q, u), ahead, known))
                earlier_fill, fill = fill, geometry.e_to_qu(e * keep)
            weighted_b = b * filters.b_weight + state.weighted_b * filters.b_memory
            residual = geometry.to_qu(e * filters.e_weight, weighted_b)
            slopes = [
                geometry.e_to_qu(e * filters.gradient * k, mirrored=True)
                for k in geometry.wavevector
            ]
            gate = _gates(gates[index], known, edges, fill, slopes, guide)
            gradients = _gradients(residual, fill, slopes, gate, geometry)
            gradients[1] += weight_modes * filters.edge_lensing
            fields = tuple(
                (1 - filters.pull[i]) * now
                + filters.step[i] * gradients[i]
                + filters.momentum[i] * (now - state.earlier_fields[i])
                for i, now in enumerate(state.fields)
            )
            deflection = tuple(d - map_sum(d * share) for d in geometry.deflection(fields[1]))
            undone = _undo(data, fields, deflection)
            return State(fields, state.fields, deflection, undone, fill, earlier_fill, weighted_b)

        zero = ops.zeros_like(seen)
        nothing = (zero, zero, zero)
        start = State(nothing, nothing, nothing[:2], (*hartley(q, u), weight), fill, fill, zero)
        end = repeat(stage, self.count, start, unroll=training)
        e, _ = geometry.to_eb(*_blend(end.undone[:2], end.fill, end.undone[2]))
        e *= on_modes(tables[-1, FILLS - 1], geometry.grid)
        kappa = _forward_kappa(end.deflection, geometry, self.order)
        return {
            "modes": [end.fields[0], kappa, end.fields[2], e],
            # Its memory of earlier stages puts back the noise that the fit itself absorbed.
            "b": end.weighted_b / on_modes(guide.b_weight[-1], geometry.grid),
            "rotation": rotation,
            "context": [*end.deflection, weight, *edges],
        }

    def _opening_fill(
        self, q: Tensor, u: Tensor, seen: Tensor, guide: Guide, geometry: Geometry, training: bool
    ) -> tuple[Tensor, Tensor]:
        """Continue the map into its gaps, so that the beam can be removed across the edges."""
        knots = knots_to_table(mixed(self.opening_knots, guide))
        keep = ops.sigmoid(guide.e_log_odds[0] + 2 * knots)
        momentum = 0.5 + mixed(self.opening_momentum, guide)

        def refill(index: Tensor, fills: Any) -> Any:
            ahead = _extrapolate(fills[0], fills[1], momentum[index])
            e, _ = geometry.to_eb(*_blend((q, u), ahead, seen))
            return geometry.e_to_qu(e * on_modes(keep[index], geometry.grid)), fills[0]

        empty = (ops.zeros_like(q), ops.zeros_like(u))
        return repeat(refill, OPENING_FILLS, (empty, empty), unroll=training)[0]

    def _filter_tables(self, guide: Guide) -> Tensor:
        """Every filter with its correction, [stage, row, ℓ]."""
        tables = knots_to_table(mixed(self.knots, guide))
        learned = Filters(*ops.split(tables, np.cumsum(_ROWS)[:-1].tolist(), axis=1))
        log_odds = guide.e_log_odds[:, None]
        corrected = Filters(
            fill=ops.sigmoid(log_odds + 2 * learned.fill),
            gradient=ops.sigmoid(log_odds) * ops.exp(learned.gradient),
            e_weight=guide.e_weight[:, None] * (1 + learned.e_weight),
            b_weight=guide.b_weight[:, None] * ops.exp(learned.b_weight),
            b_memory=guide.b_memory[:, None] * (0.3 + 0.5 * learned.b_memory),
            edge_lensing=guide.known_modes * learned.edge_lensing,
            step=0.5 * guide.error * ops.exp(learned.step),
            pull=0.5 * guide.unknown * ops.exp(learned.pull),
            momentum=0.1 + 0.5 * learned.momentum,
        )
        return ops.concatenate(list(corrected), axis=1)


def _split_rows(filters: Tensor) -> Filters:
    rows = iter(ops.unstack(filters))
    return Filters(*([next(rows) for _ in range(n)] if n > 1 else next(rows) for n in _ROWS))


def _extrapolate(now: Any, before: Any, momentum: Tensor) -> list[Tensor]:
    return [a + momentum * (a - b) for a, b in zip(now, before, strict=True)]


def _blend(data: Any, fill: Any, known: Tensor) -> list[Tensor]:
    return [f + known * (d - f) for d, f in zip(data, fill, strict=True)]


def _uniform_rotation(q: Tensor, u: Tensor, guide: Guide, geometry: Geometry) -> Tensor:
    """Fit the angle that nulls EB. Turning the map adds to it exactly, up to ±45°."""
    e, b = geometry.to_eb(q, u)
    weight = on_modes(guide.rotation_weight, geometry.grid)
    return ops.arctan2(map_sum(2 * e * b * weight), map_sum((e * e - b * b) * weight)) / 4


def _edge_nearness(weight_modes: Tensor, geometry: Geometry) -> list[Tensor]:
    k_squared = (geometry.grid.ell * geometry.grid.step) ** 2
    blurs = (np.exp(-k_squared * scale**2 / 2).astype(np.float32) for scale in _EDGE_SCALES)
    return [1 - blurred for blurred in hartley(*(weight_modes * blur for blur in blurs))]


def _gates(
    gates: Tensor, known: Tensor, edges: list[Tensor], fill: Any, slopes: Any, guide: Guide
) -> list[Tensor]:
    """Weights on each gradient's pixels: near an edge or a bright spot, a full step overshoots."""
    brightness = (fill[0] ** 2 + fill[1] ** 2) / guide.deviations[3] ** 2
    steepness = sum(part**2 for slope in slopes for part in slope) / guide.deviations[4] ** 2
    loudness = [ops.stop_gradient((x - 1) / (x + 1)) for x in (brightness, steepness)]
    inputs = [3 * (1 - known), 6 * edges[0], 6 * edges[1], *loudness]
    logits = (sum(gates[row, i] * x for i, x in enumerate(inputs)) for row in range(3))
    return [known * (1 + x / (1 + ops.abs(x))) for x in logits]


def _gradients(
    residual: Any, fill: Any, slopes: Any, gate: Any, geometry: Geometry
) -> list[Tensor]:
    """The modes of the three quadratic estimators, before normalisation."""
    (rq, ru), (q, u) = residual, fill
    screening = -(q * rq + u * ru) * gate[2]
    # A uniform τ cannot be told from the amplitude of E.
    screening -= gate[2] * map_sum(screening) / (map_sum(gate[2]) + 1e-6)
    alpha, tau = hartley(2 * (q * ru - u * rq) * gate[0], screening)
    along_y, along_x = ((dq * rq + du * ru) * gate[1] for dq, du in slopes)
    return [alpha, -geometry.divergence(along_y, along_x, geometry.deflection_per_kappa), tau]


def _undo(data: Interpolator, fields: Any, deflection: Any) -> tuple[Tensor, ...]:
    """Return Q, U and their weight with lensing, rotation and screening taken out."""
    alpha, tau = (ops.clip(m, -MAX_DISTORTION, MAX_DISTORTION) for m in hartley(*fields[::2]))
    q, u, known = data(-deflection[0], -deflection[1])
    # Series in place of exp, cos and sin, which cost more than the transforms.
    real, imaginary = 1 + tau + tau * tau / 2 - 2 * alpha * alpha, -2 * alpha * (1 + tau)
    return *turn(q, u, real, imaginary), ops.clip(ops.stop_gradient(known), 0, 1)


def _forward_kappa(deflection: Any, geometry: Geometry, order: int) -> Tensor:
    """The stages find the deflection at each source point; κ is defined at the observed point."""
    at_source = Interpolator([hartley(*deflection)], 2, order)
    guess = [ops.stop_gradient(d) for d in at_source(*deflection)]
    along_y, along_x = at_source(*guess)
    return -0.5 * geometry.divergence(along_y, along_x, geometry.wavevector)
