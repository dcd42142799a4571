"""What each network can do, as plain data. It loads no Keras."""

from typing import NamedTuple

from resunet_cmb.common.geometry import Healpix, Lattice

PAPER_WIDTH = 16  # the paper does not give it
FOREGROUND, TILE = "foreground", 64  # the network that corrects an exact fill, and its tiles' side
CHANNELS = 15  # of a whitened tile


class Design(NamedTuple):
    nsides: tuple[int, int]
    takes_images: bool
    learns_one_mask: bool
    has_physics: bool  # harmonic filters, which need float32 and gain from XLA even on a CPU


DESIGNS = {
    # Four poolings need Nside 16.
    "paper": Design((16, 512), takes_images=False, learns_one_mask=True, has_physics=False),
    # The tables of its transform grow as Nside³.
    "fast": Design((8, 128), takes_images=True, learns_one_mask=False, has_physics=True),
}


def require_trainable(preset: str, grid: Lattice) -> None:
    design = DESIGNS[preset]
    low, high = design.nsides
    if isinstance(grid, Healpix) and not (low <= grid.nside <= high and grid.can_nest):
        raise ValueError(
            f"The {preset} network takes Nside {low} to {high} in powers of two, not {grid.nside}. "
            "The exact fill needs no training and takes any."
        )
    if not (isinstance(grid, Healpix) or design.takes_images):
        raise ValueError(f'The {preset} network takes HEALPix maps. Use `preset="fast"` on images.')
