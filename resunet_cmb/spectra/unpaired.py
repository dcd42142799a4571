"""Standing in for the fiducial skies that a large map's calibration leaves out.

The noise bias needs every null sky. What α and τ add to one is almost wholly ρ × their own truth,
and a large map measures ρ and the small rest ε on a few pairs. So each other null sky n, with the
truth t, gets the partner n + ρ t + ε, whose ε is borrowed from a true pair.
"""

import numpy as np

from resunet_cmb.spectra.bands import Bands
from resunet_cmb.spectra.pairs import FIDUCIAL, NULL, TRUTH
from resunet_cmb.spectra.pseudo_spectra import Products


def with_partners(sums: list[Products], paired: int, bands: Bands) -> list[Products]:
    """From number `paired` on, `sums` hold the null sky in place of its partner."""
    pairs = sums[:paired]
    flat = np.sum([one.flat[: TRUTH + 1, TRUTH] for one in pairs], axis=0)
    change, truth = flat[FIDUCIAL] - flat[NULL], flat[TRUTH]
    response = np.divide(change, truth, out=np.zeros(len(truth)), where=truth > 0)
    long_response = _long_response(pairs, bands)

    def linear(products: Products) -> tuple[np.ndarray, np.ndarray]:
        """The partner's row of `flat`, and its harmonics of α, if ε were 0."""
        gram, alm = products.flat, products.harmonics
        row = gram[NULL, : TRUTH + 1] + response * gram[TRUTH, : TRUTH + 1]
        row[FIDUCIAL] = row[NULL] + response * row[TRUTH]
        return row, alm[NULL] + long_response * alm[TRUTH]

    def completed(own: Products, pair: Products) -> Products:
        (row, alm), (pairs_row, pairs_alm) = linear(own), linear(pair)
        own = Products(*map(np.copy, own))
        row += pair.flat[FIDUCIAL, : TRUTH + 1] - pairs_row
        own.flat[FIDUCIAL, : TRUTH + 1] = own.flat[: TRUTH + 1, FIDUCIAL] = row
        own.harmonics[FIDUCIAL] = alm + pair.harmonics[FIDUCIAL] - pairs_alm
        own.gauges[FIDUCIAL] += pair.gauges[FIDUCIAL] - pair.gauges[NULL]
        own.null_sums[FIDUCIAL] += pair.null_sums[FIDUCIAL] - pair.null_sums[NULL]
        return own

    return pairs + [completed(own, pairs[n % paired]) for n, own in enumerate(sums[paired:])]


def _long_response(pairs: list[Products], bands: Bands) -> float:
    """ρ of α below L = 100, where it is flat."""
    of_alpha = bands.on_sphere & bands.is_standard & (bands.field == "alpha")
    gram = np.sum([one.gram(bands)[: TRUTH + 1, TRUTH, of_alpha] for one in pairs], axis=(0, 2))
    return float((gram[FIDUCIAL] - gram[NULL]) / gram[TRUTH])
