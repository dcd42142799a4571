"""A whole run of `train_skyreconnet`: choose maps and masks, train, score, and write it all."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from resunet_cmb.common.devices import Devices
from resunet_cmb.common.outputs import write_json
from skyreconnet.grids import Grid, Sphere
from skyreconnet.map_files import read_map_file
from skyreconnet.masks import SIMULATED_MASKS, named_mask, varied_mask
from skyreconnet.network import feeds
from skyreconnet.network.storage import (
    attach_record,
    load_model,
    model_grid,
    save_model,
    unpack_mask,
)
from skyreconnet.network.strips import require_trainable
from skyreconnet.observed import observe
from skyreconnet.pictures import draw_summary
from skyreconnet.scores import Case, Scores, score, simulated_cases
from skyreconnet.skies import MASKS


def train_and_score(
    folder: Path,
    *,
    preset: str,
    nside: int | None,
    mask_name: str | None,
    data_paths: Sequence[Path],
    test_maps: int,
    seed: int,
    resume: bool,
    devices: Devices,
    **changes: Any,
) -> Scores | None:
    """Write model.keras, history.csv, scores.json and summary.png. `changes` alter the preset.

    Of several hosts, only the first writes and scores.
    """
    if devices.mixed_precision and preset != "paper":
        raise ValueError("--mixed-precision is for --preset paper. The filter steps need float32.")
    if data_paths:
        data = feeds.stored_maps(data_paths, seed, test_maps)
        if nside is not None and data.grid != Sphere(nside):
            raise ValueError(f"The data have {data.grid}, not Nside {nside}. Leave out --nside.")
    else:
        sphere = Sphere(nside or 64)
        require_trainable(preset, sphere)
        if preset == "paper":
            data = feeds.paper_skies(sphere, seed)
        else:
            data = feeds.fresh_skies(sphere, seed, miniature=mask_name is None)
    require_trainable(preset, data.grid)
    if preset == "paper":
        mask_name = mask_name or "circles"
    mask = None if mask_name is None else _mask(mask_name, data.grid, seed)

    with devices.scope():
        from skyreconnet.network.architectures import build
        from skyreconnet.network.training import recipe_for, train

        recipe = recipe_for(preset, data, devices.count * devices.processes, **changes)
        weights, record, history = train(
            recipe, data, mask, Path(mask_name or "").name, folder, seed, resume, devices
        )
    if not devices.is_chief:
        return None
    model = build(preset, data.model_grid, recipe.architecture, weights)
    attach_record(model, record)
    save_model(model, folder / "model.keras")
    return _report(folder, model, data.model_grid, data.test, mask, test_maps, seed, history)


def score_saved(
    folder: Path,
    path: Path | None,
    *,
    mask_name: str | None,
    data_paths: Sequence[Path],
    test_maps: int,
    seed: int,
) -> Scores:
    """Write scores.json and summary.png for a saved model, or for the shipped one."""
    grid = model_grid(path)
    data = feeds.stored_maps(data_paths, seed, test_maps) if data_paths else None
    if data.grid != grid if data else not isinstance(grid, Sphere):
        raise ValueError(f"To score this model, give --data with maps of {grid}.")
    mask = None if mask_name is None else _mask(mask_name, grid, seed)
    model = load_model(path)
    if mask is None and model.record["only_mask"]:
        mask = unpack_mask(model.record["only_mask"], grid)
    return _report(folder, model, grid, data.test if data else None, mask, test_maps, seed, [])


def _mask(name: str, grid: Grid, seed: int) -> np.ndarray:
    if isinstance(grid, Sphere):
        weights = named_mask(name, grid, seed)
    elif name in (*SIMULATED_MASKS, "planck"):
        raise ValueError(f"The mask {name} is for HEALPix maps. For images, give a file or none.")
    else:
        weights = read_map_file(Path(name)).values
    return observe(np.zeros(grid.shape), weights).seen[0]


def _report(
    folder: Path,
    model: Any,
    grid: Grid,
    maps: Sequence[np.ndarray] | None,
    mask: np.ndarray | None,
    count: int,
    seed: int,
    history: list[dict[str, float]],
) -> Scores:
    cases: Iterator[Case]
    if maps is None:
        assert isinstance(grid, Sphere)
        seen = _mask("circles", grid, seed) if mask is None else mask
        cases = simulated_cases(grid, seen, count, seed)
    else:
        rng = np.random.default_rng([seed, MASKS, 4])
        count = min(count, len(maps))
        cases = (
            (values.ravel(), varied_mask(grid, rng) if mask is None else mask, None)
            for values in maps[:count]
        )
    scores = score(model, grid, cases, count, seed)
    write_json(folder / "scores.json", scores.as_json())
    draw_summary(folder / "summary.png", grid, scores, history)
    return scores
