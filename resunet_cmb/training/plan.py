"""What a training run was asked for, checked before any work starts."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from resunet_cmb.common.curve_files import chosen_spectra
from resunet_cmb.common.datasets import Dataset
from resunet_cmb.common.devices import Devices
from resunet_cmb.common.experiment import Experiment
from resunet_cmb.common.flat_simulation import output_fields
from resunet_cmb.common.flat_sky import Grid
from resunet_cmb.common.spectra import Spectra
from resunet_cmb.patches import Patch
from resunet_cmb.stored_skies import open_skies, recorded_spectra

WIDEST_BEAM = 5.0  # arcmin: a run over a range of noise also covers the beams up to this
_ONLY_FOR = {"outputs": "paper", "skies": "paper", "stages": "guided", "noise_range": "guided"}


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
    stages: int | None = None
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
        for name, preset in _ONLY_FOR.items():
            if getattr(self, name) is not None and self.preset != preset:
                raise ValueError(f"--{name.replace('_', '-')} is for --preset {preset} only.")
        if self.devices.mixed_precision and self.preset == "guided":
            raise ValueError(
                "The guided network subtracts nearly equal maps, which needs float32. "
                "--mixed-precision is for --preset paper only."
            )
        if self.data is not None and (self.noise_range or self.skies):
            raise ValueError(
                "A dataset fixes the skies and their noise: drop --skies, --noise-range."
            )
        lowest, highest = self.noise_range or (0, math.inf)
        if not lowest <= self.experiment.noise <= highest:
            raise ValueError(f"--noise must lie in --noise-range, {lowest:g} to {highest:g}.")
        if self.skies is not None and self.skies < 3:
            raise ValueError("--skies must be 3 or more, to train, validate and test.")
        if self.test_skies < 3:
            raise ValueError("--test-skies must be 3 or more, to give errors.")

    @property
    def patch(self) -> Patch:
        return Patch(self.experiment, Grid(), self.periodic)

    def settings(self) -> dict[str, Any]:
        """What defines the run, as JSON. A resumed run must have the same."""
        ignored = ("devices", "minutes", "test_skies")
        described = {name: value for name, value in vars(self).items() if name not in ignored}
        return described | {
            "experiment": str(self.experiment),
            "spectra": self.spectra.digest,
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
    **options: Any,
) -> Plan:
    """Resolve the command's options. `spectra` holds the arguments of `chosen_spectra`."""
    experiment = Experiment.of(noise, beam)
    fields = output_fields(options.get("outputs") or 4)
    skies = open_skies(data, experiment, fields, untapered=preset == "guided") if data else None
    recorded = recorded_spectra(skies)
    if skies and recorded:
        if spectra or periodic not in (None, skies.header.settings["periodic"]):
            raise ValueError(
                f"{data} records its own spectra, and whether it wraps. Drop those options."
            )
        return Plan(
            preset, experiment, recorded, skies.header.settings["periodic"], data=skies, **options
        )
    chosen = chosen_spectra(**spectra)
    if "alpha" not in fields:
        chosen = replace(chosen, alpha=0 * chosen.alpha)
    periodic = preset == "paper" if periodic is None else periodic
    return Plan(preset, experiment, chosen, periodic, data=skies, **options)
