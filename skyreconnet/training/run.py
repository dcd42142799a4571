"""A whole run of `train_skyreconnet`: choose maps and masks, train, save and score."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from resunet_cmb.common.geometry import Flat, Healpix, Lattice
from resunet_cmb.common.learning.archive import save_archive
from resunet_cmb.common.learning.devices import Devices
from resunet_cmb.common.learning.recipe import QUICK, Recipe
from resunet_cmb.common.learning.run import Learnt, train
from skyreconnet.masks import named_mask, varied_mask
from skyreconnet.network.designs import DESIGNS, FOREGROUND, TILE, require_trainable
from skyreconnet.network.storage import FillRecord, load_model, model_record
from skyreconnet.observed import MIN_SEEN_PIXELS
from skyreconnet.skies import MASKS
from skyreconnet.training import feeds, foregrounds
from skyreconnet.training.presets import FillLesson, recipe_for
from skyreconnet.training.quick_recipe import TiedLesson
from skyreconnet.training.scores import FillScores, HeldOut, score, simulated_cases


@dataclass(frozen=True)
class Material:
    """The maps and the mask that a network is trained or scored on."""

    data_paths: Sequence[Path] = ()  # none for simulated skies
    mask: str | None = None  # as `named_mask` takes it
    mask_column: str | None = None
    test_maps: int = 20
    seed: int = 0

    def stored_maps(self) -> feeds.TrainingData | None:
        paths = self.data_paths
        return feeds.stored_maps(paths, self.seed, self.test_maps) if paths else None

    def seen(self, grid: Lattice) -> np.ndarray | None:
        if self.mask is None:
            return None
        seen = named_mask(self.mask, grid, self.seed, self.mask_column)
        if not MIN_SEEN_PIXELS <= seen.sum() < seen.size:
            raise ValueError(f"At {grid}, the mask {self.mask} hides nothing, or nearly all.")
        return seen


def train_and_score(
    folder: Path,
    material: Material,
    *,
    preset: str,
    recipe_name: str | None = None,
    nside: int | None,
    resume: bool,
    devices: Devices,
    changes: dict[str, Any],
) -> FillScores | None:
    """Write model.keras and history.csv to `folder`. `changes` alter the preset's recipe.

    Of several hosts, only the first saves and scores. The others return None.
    """
    if recipe_name and preset != "paper":
        raise ValueError('`recipe` is for `preset="paper"` only.')
    quick = recipe_name == QUICK
    if preset == FOREGROUND:
        return _train_foreground(folder, material, nside, resume, devices, changes)
    one_mask, seed = DESIGNS[preset].learns_one_mask, material.seed
    data = material.stored_maps()
    if data is None:
        sphere = Healpix(nside or 64)
        require_trainable(preset, sphere)
        if one_mask:
            data = (feeds.quick_skies if quick else feeds.paper_skies)(sphere, seed)
        else:
            data = feeds.fresh_skies(sphere, seed, miniature=material.mask is None)
    elif nside is not None and data.grid != Healpix(nside):
        raise ValueError(f"The data have {data.grid}, not Nside {nside}. Leave out `nside`.")
    require_trainable(preset, data.grid)
    if one_mask:
        material = replace(material, mask=material.mask or "circles")
    mask = material.seen(data.grid)
    recipe = recipe_for(preset, data, devices.replicas, quick, **changes)
    kinds = ["varied"] * (not one_mask) + ([Path(material.mask).name] if material.mask else [])
    masks = " and ".join(kinds)
    settings = {
        "training_skies": data.description,
        "training_masks": masks,
        "preset": preset,
        "recipe": QUICK if quick else None,
        "map_shape": data.model_grid.shape,
        "mask_column": material.mask_column,
    }
    lesson = (TiedLesson if quick else FillLesson)(preset, recipe, data, mask, seed)
    learnt = train(lesson, folder, seed=seed, settings=settings, resume=resume, devices=devices)
    if not devices.is_chief:
        return None
    only_mask = mask if one_mask else None
    record = _record(preset, data.model_grid, recipe, learnt, data.description, masks, only_mask)
    model = lesson.for_users(learnt.weights)
    save_archive(model, record, folder / "model.keras")
    return replace(_score(model, record.grid, data, mask, material), history=learnt.history)


def _train_foreground(
    folder: Path,
    material: Material,
    nside: int | None,
    resume: bool,
    devices: Devices,
    changes: dict[str, Any],
) -> FillScores | None:
    if material.data_paths or material.mask or nside:
        raise ValueError(
            "The foreground network learns from its own maps and masks, for any Nside. Leave out "
            '`data`, `mask` and `nside`, or use `preset="fast"`.'
        )
    recipe, seed = foregrounds.RECIPE.changed(**changes), material.seed
    lesson = foregrounds.ForegroundLesson(recipe, seed)
    settings = {"preset": FOREGROUND, "maps": lesson.maps}
    learnt = train(lesson, folder, seed=seed, settings=settings, resume=resume, devices=devices)
    if not devices.is_chief:
        return None
    about = foregrounds.DESCRIPTION, "scattered discs"
    record = _record(FOREGROUND, Flat((TILE, TILE)), recipe, learnt, *about, None)
    model = lesson.build()
    model.set_weights(learnt.weights)
    save_archive(model, record, folder / "model.keras")
    return replace(score_saved(folder / "model.keras", material), history=learnt.history)


def _record(
    preset: str,
    grid: Lattice,
    recipe: Recipe,
    learnt: Learnt,
    skies: str,
    masks: str,
    only_mask: np.ndarray | None,
) -> FillRecord:
    return FillRecord(
        preset=preset,
        seed=learnt.settings["seed"],
        training=learnt.settings,
        grid=grid,
        architecture=recipe.architecture,
        training_skies=skies,
        training_masks=masks,
        only_mask=only_mask,
        batch_size=recipe.batch_size,
        steps_per_epoch=recipe.schedule.steps_per_epoch,
        steps=learnt.steps,
    )


def score_saved(path: Path | None, material: Material) -> FillScores:
    """Score a saved model, or the shipped one."""
    record, data = model_record(path), material.stored_maps()
    if record.preset == FOREGROUND:
        grid = data.grid if data else foregrounds.GRIDS[0]
        return _score(load_model(path), grid, data, material.seen(grid), material, foreground=True)
    if data.grid != record.grid if data else not isinstance(record.grid, Healpix):
        raise ValueError(f"To score this model, give `data` with maps of {record.grid}.")
    mask = record.only_mask if material.mask is None else material.seen(record.grid)
    return _score(load_model(path), record.grid, data, mask, material)


def _score(
    model: Any,
    grid: Lattice,
    data: feeds.TrainingData | None,
    mask: np.ndarray | None,
    material: Material,
    foreground: bool = False,
) -> FillScores:
    count, seed = material.test_maps, material.seed
    cases: Iterator[HeldOut]
    if data is None and foreground:
        cases = foregrounds.held_out_cases(mask, count, seed)
    elif data is None or data.test is None:
        assert isinstance(grid, Healpix)
        seen = named_mask("circles", grid, seed) if mask is None else mask
        cases = simulated_cases(grid, seen, count, seed)
    else:
        rng = np.random.default_rng([seed, MASKS, 4])
        count = min(count, len(data.test))
        cases = (
            (values.ravel(), varied_mask(grid, rng) if mask is None else mask, None)
            for values in data.test[:count]
        )
    return score(model, grid, cases, count, seed, logarithm=foreground)
