"""The quick recipe's batches: squares of fresh skies, and what to learn from each."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from resunet_cmb.common.flat_skies import AnySky, Simulator, Stream
from resunet_cmb.common.learning.recipe import Batch

_LOUDNESS = {"alpha": 15.0, "kappa": 2.0, "tau": 15.0}  # at the start
_FADE = (0.1, 0.6)  # the shares of the run between which it falls to 1
_FAINT = ("alpha", "tau")
_SKIES_A_ROUND = 2**32  # so that no round sees another's


@dataclass(frozen=True)
class Crops:
    """Batches of squares, each from another sky. A set of skies serves until it is used up.

    Most of a faint field cannot be known from Q and U, and that part drowns the gradient. So skies
    come in pairs that differ in the signs of α and τ alone, from which much of the noise cancels.
    Or else the `teacher`'s estimates of α and τ, from Q and U, stand in for the truth. If those are
    posterior means, they have the same best answer without that noise.
    """

    simulator: Simulator
    deviations: dict[str, float]  # of q and each output
    side: int
    batch_size: int
    seed: int
    steps: int  # of the whole run
    round: int  # 0 for a new network, whose fields start loud
    teacher: Callable[[np.ndarray], dict[str, np.ndarray]] | None

    @property
    def per_sky(self) -> int:
        return (self.simulator.grid.shape[0] // self.side) ** 2

    def training(self, turn: int) -> list[Batch]:
        left = (
            0 if self.round else float(np.interp(turn * self.per_sky / self.steps, _FADE, (1, 0)))
        )
        loudness = {name: first**left for name, first in _LOUDNESS.items()}
        return self.batches(turn, Stream.TRAINING, loudness)

    def batches(self, turn: int, stream: Stream, loudness: dict[str, float]) -> list[Batch]:
        """The `per_sky` batches of one set of skies. The targets do not grow with loudness."""
        rows = range(turn * self.batch_size, (turn + 1) * self.batch_size)
        skies = [self._sky(row, stream, loudness) for row in rows]
        maps = {
            name: np.array([sky.qu if name == "q" else getattr(sky, name) for sky in skies])
            / np.float32(deviation * loudness.get(name, 1))
            for name, deviation in self.deviations.items()
        }
        qu, starts = maps.pop("q"), range(0, self.simulator.grid.shape[0], self.side)
        squares = [np.s_[:, y : y + self.side, x : x + self.side] for y in starts for x in starts]
        return [(qu[square], {name: maps[name][square] for name in maps}) for square in squares]

    def _sky(self, row: int, stream: Stream, loudness: dict[str, float]) -> AnySky:
        first = self.round * _SKIES_A_ROUND
        if self.teacher:
            sky = self.simulator.sky(self.seed, first + row, stream=stream)
            estimates = self.teacher(sky.qu)
            return sky._replace(**{name: estimates[name] for name in _FAINT})
        signs = loudness, loudness | {name: -loudness.get(name, 1) for name in _FAINT}
        return self.simulator.sky(self.seed, first + row // 2, stream=stream, scale=signs[row % 2])
