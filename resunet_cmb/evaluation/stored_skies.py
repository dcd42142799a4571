"""A dataset as flat skies of one experiment, checked before anything is trained or scored on it."""

from dataclasses import replace

import numpy as np

from resunet_cmb.common.flat_skies import AnySky, Sky, SkyWithTemperature
from resunet_cmb.common.geometry import PAPER_PIXEL, Flat
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.io.datasets import Dataset, open_dataset
from resunet_cmb.common.io.datasets.header import Example
from resunet_cmb.common.outputs import PathLike
from resunet_cmb.common.theory import Spectra
from resunet_cmb.estimators.interface import Patch
from resunet_cmb.estimators.plausibility import require_plausible
from resunet_cmb.evaluation.scored_skies import Skies

_RIM_OF_A_TAPER = 0.02  # the deviation on the outermost pixels over that of the map
_UNTAPERED_MARGIN = 16  # pixels: further in, dividing by the taper raises no rounding errors
_LARGEST_ALPHA = 0.1  # a deviation in radians


def open_skies(
    path: PathLike, experiment: Experiment, fields: tuple[str, ...], *, untapered: bool
) -> Dataset:
    """Open a dataset that has Q, U and `fields` on the paper's grid, from this experiment."""
    data = open_dataset(path)
    header, needed = data.header, ("q", "u", *fields)
    if any(header.shapes.get(name) != Flat().shape for name in needed):
        held = ", ".join(f"{name} {list(shape)}" for name, shape in header.shapes.items())
        raise ValueError(f"{path} must hold 128 × 128 maps of {', '.join(needed)}. It has {held}.")
    first = data.read(data.split("train")[:4])
    if header.sky == "flat":
        made_for = Experiment(header.settings["noise"], header.settings["beam"])
        if made_for != experiment or header.settings["pixel"] != PAPER_PIXEL:
            raise ValueError(
                f"{path} was simulated at {made_for} on {header.settings['pixel']:g}′ pixels, not "
                f"at {experiment} on {PAPER_PIXEL:g}′ pixels. Give its own noise and beam."
            )
    elif first["q"][:, [0, -1]].std() < _RIM_OF_A_TAPER * first["q"].std():
        data.header = replace(header, tapered=True)
    if data.header.tapered and untapered:
        raise ValueError(
            f"The maps in {path} are tapered, and the guided network takes them as observed. "
            'Use `preset="paper"`, or untapered maps.'
        )
    if header.sky != "flat":
        _require_our_units(data, first, experiment)
    return data


def recorded_spectra(data: Dataset | None) -> Spectra | None:
    stored = data and data.header.settings.get("spectra")
    return Spectra.from_dict(stored) if stored else None


def as_skies(data: Dataset, batch: Example) -> Sky:
    """Return maps as observed, of one example or of a batch. A missing α is zero.

    Tapered maps are divided by the taper, so that multiplying by it gives them back.
    """
    if not all(np.isfinite(maps).all() for maps in batch.values()):
        raise ValueError(f"{data.path} holds NaN or infinite values.")
    factor = np.float32(1)
    if data.header.tapered:
        taper = Flat().paper_taper()
        factor = np.divide(1, taper, out=np.zeros_like(taper), where=taper > 0)
    return Sky(*(batch.get(name, 0 * batch["q"]) * factor for name in Sky._fields))


def held_out(
    data: Dataset, split: str, most: int | None = None, *, temperature: bool = False
) -> Skies:
    def get(index: int) -> AnySky:
        example = {name: maps[0] for name, maps in data.read([index]).items()}
        sky = as_skies(data, example)
        return SkyWithTemperature(*sky, example["t"]) if temperature else sky

    return Skies(get, data.split(split)[:most])


def _require_our_units(data: Dataset, first: Example, experiment: Experiment) -> None:
    """A file that we did not write states no experiment, so its maps must show it."""
    skies = as_skies(data, first)
    if skies.alpha[:, 32:-32, 32:-32].std() > _LARGEST_ALPHA:
        raise ValueError(f"The alpha in {data.path} is too large for radians. Is it in degrees?")
    middle = (
        np.pad(np.ones(np.subtract(Flat().shape, 2 * _UNTAPERED_MARGIN)), _UNTAPERED_MARGIN)
        if data.header.tapered
        else None
    )
    try:
        require_plausible(skies.qu[0], Patch(experiment, depth=middle), Spectra.of())
    except ValueError as error:
        raise ValueError(f"{data.path} is not from this experiment. {error}") from None
