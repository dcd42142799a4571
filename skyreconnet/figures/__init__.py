"""The 11 figures of the SkyReconNet paper, from simulated skies and a trained network."""

from operator import methodcaller

from resunet_cmb.common.plotting import PaperFigure
from skyreconnet.figures import architecture, drawing
from skyreconnet.figures.trials import DISCS, GALAXY, study

__all__ = ["FIGURES", "study"]

_PAIRS = [
    ((2, 3), "A masked sky", "maps", drawing.masked_sky, (7.0, 4.4)),
    ((4, 8), "Target, prediction and residual", "maps", drawing.residuals, (11.0, 5.0)),
    ((5, 9), "One sky's spectrum", "spectra", drawing.one_spectrum, (7.5, 5.5)),
    ((6, 10), "Covariance of the spectra", "spectra", drawing.covariances, (10.5, 6.8)),
    ((7, 11), "Mean spectrum and its scatter", "spectra", drawing.mean_spectrum, (8.0, 7.0)),
]
_PAIRED = {
    number: PaperFigure(f"{title}, {kind} mask", methodcaller(part, kind), draw, size)
    for numbers, title, part, draw, size in _PAIRS
    for number, kind in zip(numbers, (DISCS, GALAXY), strict=True)
}
FIGURES = {
    1: PaperFigure("The architecture", architecture.compute, architecture.draw, (12.0, 9.5)),
    **dict(sorted(_PAIRED.items())),
}
