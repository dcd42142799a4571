"""The 7 figures of the ResUNet-CMB paper, from simulated skies and trained networks."""

from resunet_cmb.common.plotting import PaperFigure
from resunet_cmb.figures import architecture, results
from resunet_cmb.figures.studies import study

__all__ = ["FIGURES", "study"]

FIGURES = {
    1: PaperFigure("The architecture", architecture.compute, architecture.draw, (13.0, 5.0)),
    2: PaperFigure(
        "True α, its estimates and residuals", results.maps, results.draw_maps, (13, 5.8)
    ),
    3: PaperFigure("Spectra of the biased α", results.biased, results.draw_biased, (6.8, 4.8)),
    4: PaperFigure("α with the fields held fixed", results.fixed, results.draw_fixed, (9, 7.4)),
    5: PaperFigure("The noise of α", results.noise, results.draw_noise, (9, 7.4)),
    6: PaperFigure("The null test", results.null, results.draw_null, (9, 7.4)),
    7: PaperFigure(
        "The noise of τ and κ, with and without α", results.outputs, results.draw_outputs, (13, 6.8)
    ),
}
