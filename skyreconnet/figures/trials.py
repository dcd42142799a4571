"""The paper's two trials: the same unseen skies under the disc mask and under a Galactic one."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from tqdm import trange

from resunet_cmb.common.geometry import Healpix
from resunet_cmb.common.instrument import spherical_beam
from resunet_cmb.common.learning.recipe import QUICK
from resunet_cmb.common.notices import note
from resunet_cmb.common.outputs import PathLike, require_file
from resunet_cmb.common.plotting import Numbers
from skyreconnet.inpainting import inpaint
from skyreconnet.masks import SIMULATED_MASKS, fetch_planck_mask, named_mask
from skyreconnet.network.storage import SHIPPED_MASKS, FillRecord, model_record, shipped_model
from skyreconnet.skies import PAPER_VIEWING, TEST, numbered_sky
from skyreconnet.spectra import auto_spectra
from skyreconnet.training.feeds import PAPER_SPLIT

DISCS, GALAXY = "disc", "Galactic"
DEFAULT_SKIES = 100
_MASK_LABELS = {
    "circles": "250 discs",
    "galactic": "a synthetic Galactic mask, not Planck's",
    "planck": "Planck's common mask",
}


@dataclass(frozen=True)
class Trial:
    model: Path | None  # None for the shipped one
    sphere: Healpix
    seen: np.ndarray
    caption: str


@dataclass(frozen=True)
class Trials:
    """Computes what a figure needs when it is first asked for."""

    models: list[Path]
    count: int
    seed: int
    mask: str | None
    mask_column: str | None = None
    _trials: dict[str, Trial] = field(default_factory=dict)
    _spectra: dict[str, Numbers] = field(default_factory=dict)

    def maps(self, kind: str) -> Numbers:
        """The first sky in µK: its target, the network's mean and a sample."""
        trial = self._trial(kind)
        maps = {name: sky.astype(np.float32) for name, sky in self._fills(trial, 0).items()}
        return {**maps, "seen": trial.seen, "caption": f"{trial.caption}; 1 unseen sky"}

    def spectra(self, kind: str) -> Numbers:
        """C_ℓ in µK² of each sky, [sky, ℓ], with the beam divided out. No pixel window applies."""
        if kind not in self._spectra:
            trial = self._trial(kind)
            sphere = trial.sphere
            beam = spherical_beam(PAPER_VIEWING.beam(sphere), 2 * sphere.nside)
            rows = [
                {name: auto_spectra(sphere, sky)[0] for name, sky in self._fills(trial, n).items()}
                for n in trange(self.count, desc=f"Skies, {kind} mask", delay=2, leave=False)
            ]
            spectra = {name: np.array([row[name] for row in rows]) / beam**2 for name in rows[0]}
            self._spectra[kind] = {**spectra, "caption": trial.caption}
        return self._spectra[kind]

    def _fills(self, trial: Trial, index: int) -> dict[str, np.ndarray]:
        sky, _ = numbered_sky(trial.sphere, PAPER_VIEWING, self.seed, TEST, index)
        seed = self.seed * 2**32 + index
        fill = inpaint(sky, trial.seen, method="network", model=trial.model, check=False, seed=seed)
        return {"target": sky, "mean": fill.mean, "sample": fill.samples[0]}

    def _trial(self, kind: str) -> Trial:
        if kind not in self._trials:
            model = self._model_for(kind)
            record = model_record(model)
            sphere = record.grid
            assert isinstance(sphere, Healpix)
            if record.only_mask is not None:
                name, seen = record.training_masks, record.only_mask
            else:
                name = "circles" if kind == DISCS else self.mask or _planck_or_synthetic()
                seen = named_mask(name, sphere, self.seed, self.mask_column)
            network = f"The {record.preset} network ({model.name if model else 'shipped'})"
            if record.training.get("recipe") == QUICK:
                network = (
                    f"The paper's network (width {record.architecture['width']}, quick recipe)"
                )
            mask = _MASK_LABELS.get(name, f"the mask {Path(name).name}")
            caption = f"{network} at {sphere}; {mask} ({1 - seen.mean():.0%} hidden)"
            self._trials[kind] = Trial(model, sphere, seen, caption)
        return self._trials[kind]

    def _model_for(self, kind: str) -> Path | None:
        """A paper's network serves the trial of the one mask that it learnt, a fast one either."""

        def trial_of(record: FillRecord) -> str | None:
            if record.only_mask is None:
                return None
            return DISCS if record.training_masks == "circles" else GALAXY

        serving = {trial_of(model_record(model)): model for model in self.models}
        return serving.get(kind) or serving.get(None)


def study(
    *,
    models: list[Path],
    count: int | None,
    full: bool,
    seed: int,
    preset: str | None = None,
    mask: PathLike | None = None,
    mask_column: str | None = None,
) -> Trials:
    """`mask` is the Galactic mask: a file, "planck", "galactic", or None for Planck's if online."""
    count = count or (PAPER_SPLIT[-1] if full else DEFAULT_SKIES)
    if count < 3:
        raise ValueError("The covariances need at least 3 skies.")
    if preset == "paper":
        if mask is not None and mask != "galactic":
            raise ValueError(
                "The shipped copy of the paper's network learnt the synthetic Galactic mask. For "
                "another `mask`, train one with train_skyreconnet and give it as `model`."
            )
        models = [shipped_model(preset=preset, mask=name) for name in SHIPPED_MASKS]
    for model in models:
        if not isinstance(model_record(model).grid, Healpix):
            raise ValueError(f"{model} was trained on images. The figures need a HEALPix model.")
    if mask is not None and str(mask) not in (*SIMULATED_MASKS, "planck"):
        require_file(mask)
    return Trials(list(models), count, seed, None if mask is None else str(mask), mask_column)


def _planck_or_synthetic() -> str:
    try:
        fetch_planck_mask()
    except ValueError as error:
        note(f"{error} These figures use a synthetic Galactic mask instead.")
        return "galactic"
    return "planck"
