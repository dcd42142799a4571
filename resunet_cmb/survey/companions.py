"""Further maps on an observation's pixels: its splits, simulations of its noise, and tracers."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from resunet_cmb.common.io.maps import (
    Columns,
    is_npy,
    is_path,
    load_npy,
    read_polarization,
    require_same_frame,
)
from resunet_cmb.common.io.weights import ordering_beside, read_mask, read_scalars
from resunet_cmb.common.notices import note
from resunet_cmb.common.outputs import require_file
from resunet_cmb.common.skymap import SkyMap
from resunet_cmb.common.units import microkelvin_per

_MOST_SPLITS = 64
_LEAST_WEIGHT = 0.01  # of a split in the map, over an equal share
_SAMPLED = 500_000  # values, from which the splits' weights are fitted
_OTHER_SKY = 0.25  # of the map's variance: more than its own noise and a gain could leave over


@dataclass(frozen=True)
class Reading:
    """How the map was read. What a companion does not say of itself is the same as the map's."""

    own_unit: str  # the map's, before it went to µK
    unit: str | None = None  # this and the next two overrule a file's header
    convention: str | None = None
    nest: bool | None = None
    columns: Columns = None

    def beside(self, sky: SkyMap, name: str, q: Any, u: Any = None) -> SkyMap:
        """Q and U in µK on the pixels of `sky`."""
        nest = ordering_beside(q, name, sky.form) if self.nest is None else self.nest
        columns = self.columns if is_path(q) and sky.form.path else None
        other = read_polarization(
            q, u, columns=columns, unit=self.unit, convention=self.convention, nest=nest
        )
        require_same_frame(sky.form, other.form, name)
        sky.geometry.gather(other.seen[0], other.geometry, name)  # its refusal then has the name
        other = other.on(sky.geometry)
        factor = np.full((2, 1), microkelvin_per(other.unit or self.own_unit), np.float32)
        if not other.form.convention and sky.form.convention == "IAU":
            factor[1] *= -1
        return replace(other, values=other.values * factor, unit="uK")


def with_splits(sky: SkyMap, splits: Any, reading: Reading) -> tuple[SkyMap, np.ndarray]:
    """Return the sky less the splits' gaps, and k - 1 independent differences of the k splits.

    The map is nearly Σ w_j s_j, with weights that are fitted. For unit vectors v that are normal to
    √w, Σ v_j √w_j s_j has no sky, and as much noise as the map. They are [k - 1, *sky.values].
    """
    read = [reading.beside(sky, f"Split {n}", *one) for n, one in enumerate(_split_maps(splits))]
    if any(one.values.shape != sky.values.shape for one in read):
        raise ValueError("Each of `splits` must have the map's shape, and that of its batch.")
    hit = np.all([one.seen[0] & one.values.any(axis=1).all(axis=0) for one in read], axis=0)
    if missed := np.count_nonzero(sky.seen[0] & ~hit):
        note(f"Took the {missed:,} pixels that a split lacks as gaps.")
        sky = sky.masked(hit)
    values = np.array([one.values for one in read]) * sky.seen
    roots = np.sqrt(_weights(values, sky))
    normals = np.linalg.svd(roots[None])[2][1:]
    return sky, np.tensordot((normals * roots).astype(np.float32), values, 1)


def _split_maps(splits: Any) -> list[tuple[Any, ...]]:
    entries = [splits] if is_path(splits) or not isinstance(splits, Iterable) else list(splits)
    if all(map(is_path, entries)):
        found: list[tuple[Any, ...]] = [(path,) for path in entries]
    elif len(entries) == 2 and np.shape(entries[0]) == np.shape(entries[1]) != ():
        found = list(zip(*entries, strict=True))
    else:
        found = []
    if not 2 <= len(found) <= _MOST_SPLITS:
        raise ValueError(
            f"`splits` takes 2 to {_MOST_SPLITS} files of Q and U, or the pair (q_splits, "
            "u_splits), each with one map for each split."
        )
    return found


def _weights(splits: np.ndarray, sky: SkyMap) -> np.ndarray:
    """The weights, of sum 1, with which the splits come closest to the map."""
    used = np.flatnonzero(sky.seen[0])
    used = used[:: len(used) // _SAMPLED + 1]
    if not used.size:
        raise ValueError("No pixel of the map is seen in every one of `splits`.")
    *others, whole = (m[0][:, used].astype(float) for m in (*splits, sky.values))
    last, *rest = (
        (m - m.mean(1, keepdims=True)).ravel() for m in (others[-1], *others[:-1], whole)
    )
    *steps, wanted = np.array(rest) - last
    fitted, _, rank, _ = np.linalg.lstsq(np.transpose(steps), wanted, rcond=1e-5)
    if rank < len(steps):
        raise ValueError("Some of `splits` are the same map. Each needs noise of its own.")
    weights = np.append(fitted, 1 - fitted.sum())
    left = np.var(wanted - fitted @ steps) / whole.var()
    if left > _OTHER_SKY or weights.min() < _LEAST_WEIGHT / len(weights):
        raise ValueError(
            "The map is no weighted mean of `splits`. Give their coadd as the map, and check that "
            "they have its sky, unit and sign of U."
        )
    return weights


class NoiseMaps:
    """Simulations of the map's noise and foregrounds, each read only when it is needed."""

    def __init__(self, source: Any, sky: SkyMap, reading: Reading) -> None:
        """`source` is a list of files or maps, a stack [n, 2 or 3, ...], or (q_stack, u_stack)."""
        self._sky, self._reading = sky, reading
        if is_path(source):
            source = load_npy(source) if is_npy(source) else [source]
        if not isinstance(source, Iterable):
            raise ValueError("`noise_maps` takes a list of files, or a stack of maps of Q and U.")
        if not hasattr(source, "__getitem__"):  # such as what `Path.glob` gives
            source = list(source)
            source = sorted(source) if all(map(is_path, source)) else source
        is_pair = isinstance(source, tuple | list) and len(source) == 2 and not is_path(source[0])
        self._stacks = list(source) if is_pair else [source]
        if len(self._stacks[0]) != len(self._stacks[-1]):
            raise ValueError("`noise_maps` must have as many maps of U as of Q.")

    def __len__(self) -> int:
        return len(self._stacks[0])

    @property
    def bytes(self) -> int:
        """That each takes in memory."""
        return self._sky.values[0].nbytes

    @cached_property
    def digest(self) -> str:
        """Of their contents, so that a file may move but not change."""
        found = []
        for entry in (stack[n] for n in range(len(self)) for stack in self._stacks):
            if is_path(entry):
                with require_file(entry).open("rb") as file:
                    found.append(hashlib.file_digest(file, "sha256").digest())
            else:
                found.append(hashlib.sha256(np.ascontiguousarray(entry)).digest())
        if len(set(found)) < len(found):
            raise ValueError("Some of `noise_maps` are the same map. Each needs noise of its own.")
        return hashlib.sha256(b"".join(found)).hexdigest()

    def read(self, number: int) -> np.ndarray:
        """Q and U in µK, [2, pixel], and 0 where the map is not seen."""
        entries = [stack[number] for stack in self._stacks]
        name = str(entries[0]) if is_path(entries[0]) else f"Noise map {number}"
        noise = self._reading.beside(self._sky, name, *entries)
        if len(noise.values) > 1:
            raise ValueError(f"{name} is a batch. Each of `noise_maps` must be one Q and one U.")
        if gaps := np.count_nonzero(self._sky.seen[0] & ~noise.seen[0]):
            raise ValueError(f"{name} lacks {gaps:,} pixels of the map. Mask them in the map too.")
        return noise.values[0] * self._sky.seen


def read_tracers(tracer: Any, sky: SkyMap, mask: Any, column: Columns) -> np.ndarray:
    """One map, or one for each of the batch, [n, pixel]. A gap in one is NaN in all."""
    tracers = read_scalars(tracer, sky, "The tracer", column=column)
    seen = np.isfinite(tracers).all(0)
    if mask is not None:
        seen &= read_mask(mask, sky.geometry, form=sky.form, option="tracer_mask")[0]
    if not np.any(seen & sky.seen[0]) or not np.ptp(tracers[:, seen & sky.seen[0]], axis=1).all():
        raise ValueError("The tracer is missing or constant wherever the map is seen.")
    return np.where(seen, tracers, np.nan)
