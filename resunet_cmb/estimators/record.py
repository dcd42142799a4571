"""What a saved ResUNet-CMB model records about itself."""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.instrument import Curve, Experiment
from resunet_cmb.common.learning.archive import Record
from resunet_cmb.common.resolution import PAPER_ONLY, working_pixel
from resunet_cmb.common.theory import Spectra
from resunet_cmb.estimators.interface import Gains, Patch

_NOISE_TOLERANCE = 1.1
_BEAM_TOLERANCE = 0.15  # arcmin


class Architecture(NamedTuple):
    title: str
    tapers: bool  # it tapers its input, and takes only the whole patches that it was trained on
    makes_b: bool


ARCHITECTURES = {
    "guided": Architecture("guided network", tapers=False, makes_b=True),
    "paper": Architecture("the paper's network", tapers=True, makes_b=False),
}


@dataclass(frozen=True, kw_only=True)
class ModelRecord(Record):
    """What a model was trained for. Its `preset` is a key of ARCHITECTURES."""

    SYSTEM = "ResUNet-CMB"
    # Version 1 lacks `pixel_range` and the spectra of temperature. In 1 and 2 a guided network
    # always has a head.
    VERSION = 3

    experiment: Experiment
    noise_range: tuple[float, float]  # µK-arcmin
    beam_range: tuple[float, float]  # arcmin
    pixel_range: tuple[float, float] = PAPER_ONLY  # arcmin, of the working pixel
    grid: Flat
    periodic: bool  # whether the skies of `gains` were
    spectra: Spectra
    gains: Gains = field(default_factory=dict)  # A_ℓ on `patch`
    b_transfer: Curve | None = None

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.preset]

    @property
    def patch(self) -> Patch:
        return Patch(self.experiment, self.grid, self.periodic)

    def grid_for(self, *experiments: Experiment) -> Flat:
        return Flat(pixel=working_pixel(*experiments, within=self.pixel_range))

    def has_gains_for(self, patch: Patch) -> bool:
        """A network that tapers its input cannot tell whether a patch wraps."""
        return self.architecture.tapers or patch == self.patch

    def covers(self, experiment: Experiment) -> bool:
        (quietest, loudest), (narrowest, widest) = self.noise_range, self.beam_range
        return (
            quietest / _NOISE_TOLERANCE <= experiment.noise <= loudest * _NOISE_TOLERANCE
            and narrowest - _BEAM_TOLERANCE <= experiment.beam <= widest + _BEAM_TOLERANCE
        )

    def require_covers(self, experiment: Experiment) -> None:
        if not self.covers(experiment):
            ranges = self.noise_range, self.beam_range
            noise, beam = (" to ".join(f"{x:g}" for x in dict.fromkeys(r)) for r in ranges)
            raise ValueError(
                f"This model is for {noise} µK-arcmin with a {beam}′ beam, not for {experiment}. "
                "Leave out the model to use a shipped one, or train one for this experiment."
            )

    def require_takes_temperature(self) -> None:
        if self.architecture.tapers:
            raise ValueError("The paper's network takes no temperature. Leave out one of the two.")

    def encoded(self) -> dict[str, Any]:
        return {
            "experiment": {"noise": self.experiment.noise, "beam": self.experiment.beam},
            "grid": asdict(self.grid),
            "spectra": self.spectra.as_dict(),
            "gains": {name: asdict(curve) for name, curve in self.gains.items()},
            "b_transfer": self.b_transfer and asdict(self.b_transfer),
        }

    @classmethod
    def decoded(cls, stored: dict[str, Any]) -> dict[str, Any]:
        return {
            "experiment": Experiment(**stored["experiment"]),
            "noise_range": tuple(stored["noise_range"]),
            "beam_range": tuple(stored["beam_range"]),
            "pixel_range": tuple(stored.get("pixel_range", PAPER_ONLY)),
            "grid": Flat(tuple(stored["grid"]["shape"]), stored["grid"]["pixel"]),
            "spectra": Spectra.from_dict(stored["spectra"]),
            "gains": {name: Curve.of(**curve) for name, curve in stored["gains"].items()},
            "b_transfer": stored["b_transfer"] and Curve.of(**stored["b_transfer"]),
        }
