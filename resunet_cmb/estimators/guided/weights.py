"""What training gives the stages: corrections to the guide's filters, and how they are applied."""

from typing import Any, NamedTuple, Self

import numpy as np

from resunet_cmb.common import ops
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.ops import Tensor
from resunet_cmb.common.theory import Spectra
from resunet_cmb.estimators.guided.guide import NOISE_ANCHORS, TABLE_SIZE, Guide, make_guide

KNOTS = 16
OPENING_FILLS = 4  # rounds of filling the gaps before the stages start
FILLS = 2  # rounds in each stage
GATES, _GATE_INPUTS = 3, 5  # one gate a field
_NEAR_EDGE_INPUT = 1

# Saved weights are corrections to the values below, so changing one changes every saved model.
_DAMPING = 0.5  # the share of Newton's step that an untrained stage takes
_MOMENTUM = 0.1  # of the fields
_B_MEMORY = 0.3  # the share of the last stage's weighted B that is kept, where it is not noise
_OPENING_MOMENTUM, _FILL_MOMENTUM = 0.5, 0.4  # of filling the gaps
_ODDS_REACH = 2.0  # how far a unit weight moves the log odds of keeping an E mode
_LINEAR_REACH = 0.5  # how far it moves the momentum, or B's memory
_SHRINK_REACH = 0.5  # how far it moves the log of the last filter


class Layout(NamedTuple):
    """The sizes of a guided network, which its file records."""

    stages: int
    order: int  # of the spline that undoes lensing: 1, or 2 for very low noise
    width: int  # of the convolutional head, or 0 for none
    pixel: float
    beam_floor: float = 0.0

    def guide(self, experiment: Experiment, spectra: Spectra, pixel: float) -> Guide:
        """The stages work in pixels, so the guide alone says how wide those are."""
        return make_guide(experiment, spectra, pixel, self.stages, self.beam_floor)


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


_ROWS = Filters(FILLS, 1, 1, 1, 1, 1, 3, 3, 3)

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


class Tuning(NamedTuple):
    """All that the stages need for one guide. Filters are tables like the guide's."""

    opening_keep: Tensor  # [round, ℓ]
    opening_momentum: Tensor  # [round]
    filters: Tensor  # [stage, row, ℓ]
    gates: Tensor  # [stage, field, input]
    fill_momentum: Tensor  # [stage, round]
    shrink: Tensor  # [field + E, ℓ] the last filter

    def slower_where_steep(self, caution: float) -> Self:
        """With shorter steps where the sky's gradient is large, which is the gates' last input."""
        return self._replace(gates=self.gates - caution * np.eye(_GATE_INPUTS, dtype="f4")[-1])


class Corrections(NamedTuple):
    """The trained weights. Each has one set for all noise levels, and one for each anchor."""

    knots: Tensor
    gates: Tensor
    fill_momentum: Tensor
    opening_knots: Tensor
    opening_momentum: Tensor
    output_knots: Tensor

    @classmethod
    def zeros(cls, stages: int) -> Self:
        per_stage = (stages, sum(_ROWS), KNOTS), (stages, GATES, _GATE_INPUTS), (stages, FILLS)
        shapes = (*per_stage, (OPENING_FILLS, KNOTS), (OPENING_FILLS,), (GATES + 1, KNOTS))
        return cls(*(np.zeros((1 + len(NOISE_ANCHORS), *shape), np.float32) for shape in shapes))

    @classmethod
    def cautious(cls, stages: int) -> Self:
        """Short steps with a long memory. At low noise the full ones diverge."""
        start = cls.zeros(stages)
        start.knots[0] = np.repeat(_CAUTIOUS, _ROWS)[:, None]
        start.gates[0, ..., _NEAR_EDGE_INPUT] = _CAUTIOUS_NEAR_EDGES
        return start

    def applied_to(self, guide: Guide) -> Tuning:
        own = Corrections(*(ops.tensordot(guide.conditions, weights, 1) for weights in self))
        return Tuning(
            ops.sigmoid(guide.e_log_odds[0] + _ODDS_REACH * _table(own.opening_knots)),
            _OPENING_MOMENTUM + own.opening_momentum,
            _corrected(guide, _table(own.knots)),
            own.gates,
            _FILL_MOMENTUM + own.fill_momentum,
            ops.exp(_SHRINK_REACH * _table(own.output_knots)),
        )


def by_name(rows: Tensor) -> Filters:
    """One stage of `Tuning.filters`."""
    each = iter(ops.unstack(rows))
    return Filters(*([next(each) for _ in range(n)] if n > 1 else next(each) for n in _ROWS))


def _table(knots: Tensor) -> Tensor:
    """Interpolate linearly from [..., KNOTS] to the guide's tables, up to the Nyquist frequency."""
    position = np.minimum(np.linspace(0, 2**0.25, TABLE_SIZE), 1) * (KNOTS - 1)
    hats = np.maximum(1 - abs(position - np.arange(KNOTS)[:, None]), 0)
    return ops.matmul(knots, hats.astype(np.float32))


def _corrected(guide: Guide, tables: Tensor) -> Tensor:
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
