"""The `.npz` files of the ResUNet-CMB authors: tapered, upside down, and with α in degrees."""

import math
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from resunet_cmb.common.geometry import Flat, qu_to_eb
from resunet_cmb.common.io.datasets.header import DTYPE, Example, Header, Reader

_LEAST_CORRELATION = 0.7  # the right signs give over 0.9, and one wrong sign about 0
_NAMES = {
    "q": ("q_obs", "q_len"),
    "u": ("u_obs", "u_len"),
    "alpha": ("tru_cbfringe",),
    "kappa": ("tru_kappa",),
    "tau": ("tru_tau",),
    "e": ("e_prim", "e_unl"),
}


def open_reader(path: Path) -> tuple[Header, Reader]:
    try:
        with zipfile.ZipFile(path) as archive:
            stacks = {
                name: _Stack(archive, archive.getinfo(f"{key}.npy"), path)
                for name, keys in _NAMES.items()
                for key in reversed(keys)
                if f"{key}.npy" in archive.namelist()
            }
    except (zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is truncated, or is not an .npz file.") from error
    if not {"q", "u", "e"} <= set(stacks) or len({s.shape for s in stacks.values()}) > 1:
        raise ValueError(
            f"{path} must hold q_obs, u_obs, e_prim and the tru_ fields, all of one shape, as the "
            "ResUNet-CMB authors' files do. Save other arrays as HDF5."
        )
    count, *shape = stacks["q"].shape
    q, u, e = (stacks[name].read(range(min(count, 4))) for name in "que")
    q_sign, u_sign = _signs(q, u, e, path)
    factors = {"q": q_sign, "u": u_sign, "alpha": math.radians(q_sign * u_sign)}

    def read(indices: Sequence[int]) -> Example:
        return {name: stack.read(indices) * factors.get(name, 1) for name, stack in stacks.items()}

    return Header("own", count, dict.fromkeys(stacks, tuple(shape)), tapered=True), read


def _signs(q: np.ndarray, u: np.ndarray, e: np.ndarray, path: Path) -> tuple[int, int]:
    """The files state no convention, and pixell's has changed: take the one that gives their E."""
    for q_sign, u_sign in product((1, -1), repeat=2):
        found, _ = qu_to_eb(q_sign * q, u_sign * u, Flat(q.shape[1:]))
        if np.sum(found * e) > _LEAST_CORRELATION * np.sqrt(np.sum(found**2) * np.sum(e**2)):
            return q_sign, u_sign
    raise ValueError(
        f"The E in {path} is not that of its Q and U, whichever their signs. Check that the three "
        "are of the same skies, in the same order and the same way up."
    )


class _Stack:
    """One member's maps, read in place. `numpy.load` would hold them all in memory."""

    def __init__(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> None:
        self.file: IO[bytes]
        if member.compress_type == zipfile.ZIP_STORED:
            self.file = path.open("rb")
            self.file.seek(member.header_offset + 26)  # the lengths of the name and of the extras
            self.file.seek(sum(struct.unpack("<HH", self.file.read(4))), 1)
        else:
            self.file = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as the reader)
            shutil.copyfileobj(archive.open(member), self.file)
            self.file.seek(0)
        short = npy.read_magic(self.file) == (1, 0)
        read_header = npy.read_array_header_1_0 if short else npy.read_array_header_2_0
        shape, fortran_order, self.dtype = read_header(self.file)
        if fortran_order or self.dtype.kind != "f" or len(shape) < 3 or shape[3:] not in ((), (1,)):
            raise ValueError(f"{member.filename} in {path} is not C-ordered floats [count, y, x].")
        self.shape, self.start = shape[:3], self.file.tell()

    def read(self, indices: Sequence[int]) -> np.ndarray:
        maps = np.empty((len(indices), *self.shape[1:]), self.dtype)
        for row, index in zip(maps, indices, strict=True):
            self.file.seek(self.start + int(index) * row.nbytes)
            row.flat = np.frombuffer(self.file.read(row.nbytes), self.dtype)
        return maps[:, ::-1].astype(DTYPE)
