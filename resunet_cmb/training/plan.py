"""What a training run was asked for, checked before any work starts."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from resunet_cmb.common.flat_skies import output_fields
from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.io.curves import chosen_spectra
from resunet_cmb.common.io.datasets import Dataset
from resunet_cmb.common.learning.devices import Devices
from resunet_cmb.common.learning.recipe import QUICK
from resunet_cmb.common.resolution import ANY_PIXEL, PAPER_ONLY, working_pixel
from resunet_cmb.common.theory import Spectra
from resunet_cmb.estimators.interface import Patch
from resunet_cmb.estimators.record import ARCHITECTURES, ModelRecord
from resunet_cmb.evaluation.stored_skies import open_skies, recorded_spectra
from resunet_cmb.models import Trained, choose_model, open_model

WIDEST_NARROW_BEAM = 5.0  # arcmin. Models for wider ones work on coarser pixels.
_FEWEST_SKIES = 3
_AUTHORS_ALPHA_AMPLITUDE = 0.12**2  # deg², in their code. Their paper rounds it.


class Preset(NamedTuple):
    periodic: bool  # whether its skies wrap around, unless the user says
    own_options: tuple[str, ...]  # that no other preset takes


PRESETS = {
    "guided": Preset(periodic=False, own_options=("stages", "noise_range", "widest_beam")),
    "paper": Preset(
        periodic=True,
        own_options=("outputs", "skies", "recipe", "crop", "refine", "teacher", "r2_weight"),
    ),
}


@dataclass(frozen=True)
class Plan:
    """Options that are None take the preset's value."""

    preset: str
    experiment: Experiment
    spectra: Spectra
    periodic: bool
    seed: int = 0
    data: Dataset | None = None
    test_skies: int = 1000
    noise_range: tuple[float, float] | None = None
    widest_beam: float | None = None  # arcmin, of a run over a range of noise
    stages: int | None = None
    recipe: str | None = None
    crop: int | None = None
    refine: Trained | None = None  # a model of the quick recipe, to go on from
    teacher: Trained | None = None  # a guided model, whose α and τ that one then learns
    r2_weight: float | None = None  # of ln(1 - R²) in the quick recipe's loss, beside the bands'
    outputs: int | None = None
    skies: int | None = None
    width: int | None = None
    batch_size: int | None = None
    epochs: int | None = None
    steps_per_epoch: int | None = None
    learning_rate: float | None = None
    minutes: float | None = None
    devices: Devices = field(default_factory=Devices)

    def __post_init__(self) -> None:
        for other, preset in PRESETS.items():
            for name in preset.own_options:
                if other != self.preset and getattr(self, name) is not None:
                    raise ValueError(f'`{name}` is for `preset="{other}"` only.')
        if self.recipe == QUICK and (self.data or self.skies):
            raise ValueError("The quick recipe draws fresh skies of its own: drop `data`, `skies`.")
        if (self.crop or self.refine or self.r2_weight) and self.recipe != QUICK:
            raise ValueError('`crop`, `refine` and `r2_weight` are for `recipe="quick"` only.')
        if self.refine:
            self._require_refinable(self.refine.record)
        if self.teacher:
            self._require_teachable()
        if self.data is not None and (self.noise_range or self.skies):
            raise ValueError(
                "A dataset fixes the skies and their noise: drop `skies`, `noise_range`."
            )
        lowest, highest = self.noise_range or (0, math.inf)
        if not lowest <= self.experiment.noise <= highest:
            raise ValueError(f"`noise` must lie in `noise_range`, {lowest:g} to {highest:g}.")
        if self.widest_beam and not self.noise_range:
            raise ValueError("`widest_beam` is for a run over a `noise_range`.")
        if self.skies is not None and self.skies < _FEWEST_SKIES:
            raise ValueError("`skies` must be 3 or more, to train, validate and test.")
        if self.test_skies < _FEWEST_SKIES:
            raise ValueError("`test_skies` must be 3 or more, to give errors.")

    def _require_refinable(self, record: ModelRecord) -> None:
        if record.training.get("recipe") != QUICK:
            raise ValueError("`refine` takes a model of the quick recipe.")
        for name in ("width", "outputs"):
            if getattr(self, name) not in (None, record.training[name]):
                raise ValueError(f"The model to refine has `{name}` {record.training[name]}.")

    def _require_teachable(self) -> None:
        if not self.refine or "alpha" not in output_fields(self.outputs or 4):
            raise ValueError("`teacher` needs a model to `refine`, with 4 outputs.")
        if not self.periodic or self.devices.replicas > 1:
            raise ValueError("`teacher` needs periodic skies, and one device.")

    @property
    def round(self) -> int:
        """How many runs the weights have behind them."""
        return 1 + (self.refine.record.training.get("round") or 0) if self.refine else 0

    @property
    def beam_range(self) -> tuple[float, float]:
        beam = self.experiment.beam
        if not self.noise_range:
            return beam, beam
        return 0, max(beam, self.widest_beam or WIDEST_NARROW_BEAM)

    @property
    def is_wide(self) -> bool:
        return self.preset == "guided" and self.beam_range[1] > WIDEST_NARROW_BEAM

    @property
    def pixel_range(self) -> tuple[float, float]:
        if self.data or not self.is_wide:
            return PAPER_ONLY
        if self.noise_range:
            return ANY_PIXEL
        return (working_pixel(self.experiment),) * 2

    @property
    def patch(self) -> Patch:
        pixel = working_pixel(self.experiment, within=self.pixel_range)
        return Patch(self.experiment, Flat(pixel=pixel), self.periodic)

    @property
    def changes(self) -> dict[str, Any]:
        """What the user changed of either preset's recipe."""
        names = ("width", "batch_size", "epochs", "steps_per_epoch", "learning_rate", "minutes")
        return {name: getattr(self, name) for name in names}

    def settings(self) -> dict[str, Any]:
        """What defines the run besides its recipe, as JSON. A resumed run must have the same."""
        return {
            "preset": self.preset,
            "recipe": QUICK if self.recipe == QUICK else None,
            "round": self.round or None,
            "refined": self.refine and self.refine.record.training,
            "teacher": self.teacher and self.teacher.description,
            "r2_weight": self.r2_weight,
            "experiment": str(self.experiment),
            "noise_range": self.noise_range,
            "widest_beam": self.widest_beam,
            "spectra": self.spectra.digest,
            "periodic": self.periodic,
            "skies": self.skies,
            "data": self.data and [Path(self.data.path).name, self.data.header.count],
        }


def make_plan(
    *,
    preset: str,
    noise: float,
    beam: float | None,
    data: Path | None,
    periodic: bool | None,
    spectra: dict[str, Any],
    refine: Path | None = None,
    teacher: bool = False,
    **options: Any,
) -> Plan:
    """Resolve the command's options. `spectra` holds the arguments of `chosen_spectra`."""
    experiment = Experiment.of(noise, beam)
    if refine:
        options["refine"] = start = open_model(refine)
        options["outputs"] = options.get("outputs") or start.record.training.get("outputs")
    fields = output_fields(options.get("outputs") or 4)
    untapered = not ARCHITECTURES[preset].tapers
    skies = open_skies(data, experiment, fields, untapered=untapered) if data else None
    recorded = recorded_spectra(skies)
    if skies and recorded:
        if spectra or periodic not in (None, skies.header.settings["periodic"]):
            raise ValueError(
                f"{data} records its own spectra, and whether it wraps. Drop those options."
            )
        return Plan(
            preset, experiment, recorded, skies.header.settings["periodic"], data=skies, **options
        )
    if preset == "paper" and options.get("recipe") != QUICK and "alpha_spectrum" not in spectra:
        spectra = {"alpha_amplitude": _AUTHORS_ALPHA_AMPLITUDE} | spectra
    chosen = chosen_spectra(**spectra)
    if "alpha" not in fields:
        chosen = replace(chosen, alpha=0 * chosen.alpha)
    if teacher:
        options["teacher"] = choose_model(None, experiment).assuming(chosen)
    periodic = PRESETS[preset].periodic if periodic is None else periodic
    return Plan(preset, experiment, chosen, periodic, data=skies, **options)
