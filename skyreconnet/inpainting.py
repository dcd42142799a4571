"""`inpaint`: reading a masked map, and filling it."""

import warnings
from typing import Any

from resunet_cmb.common.geometry import Healpix
from resunet_cmb.common.io.maps import Columns
from resunet_cmb.common.io.weights import SEEN_ABOVE
from resunet_cmb.common.units import is_number
from skyreconnet.fill import Fill, require_count
from skyreconnet.gaussian.long_modes import DIPOLES
from skyreconnet.methods.diffusion import NO_SAMPLES
from skyreconnet.methods.whole_map import LOOSEST_TOLERANCE
from skyreconnet.observed import observed_sky, pixels_to_fill, stated_noise
from skyreconnet.request import Request

METHODS = ("exact", "network", "diffusive")


def inpaint(
    sky: Any,
    mask: Any = None,
    *,
    samples: int = 1,
    seed: int | None = None,
    method: str | None = None,
    model: Any = None,
    check: bool = True,
    cl: Any = None,
    beam: Any = None,
    noise: float | None = None,
    variance: Any = None,
    ivar: Any = None,
    pixel_window: bool = False,
    dipole: str = "auto",
    logarithm: bool | None = None,
    fill_outside: bool = False,
    pol_mask: Any = None,
    threshold: float = SEEN_ABOVE,
    unit: str | None = None,
    convention: str | None = None,
    nest: bool | None = None,
    columns: Columns = None,
    mask_column: Columns = None,
    pol_mask_column: Columns = None,
    variance_columns: Columns = None,
    ivar_column: Columns = None,
    tolerance: float = 1e-4,
    max_iterations: int = 3000,
    progress: bool = False,
) -> Fill:
    """Fill the hidden pixels of a map. The seen ones come back unchanged.

    Maps, masks and tables may be objects or the paths of files.

    Args:
        sky: HEALPix in any one unit, T as [npix] or I, Q, U as [3, npix]; an enmap of T or
            I, Q, U; or an image [y, x]. It may be a Quantity, a masked array or a list.
            NaN, UNSEEN and masked entries are hidden pixels.
        mask: Between 0 and 1, and above `threshold` where the sky was seen. With I, Q, U it may
            have one row for T and one for Q and U.
        samples: How many to draw now. With 0, the mean is computed instead.
        seed: Gives the same samples again. Use another for each sky of a Monte Carlo set.
        method: "exact", "network", or "diffusive", which has no samples. The default is the exact
            fill, and on a foreground the network that corrects it.
        model: A trained network or its path, which selects that method.
        check: Whether to try a network on seen pixels first, and refuse it if it does badly.
        cl: Plain C_ℓ from ℓ = 0 in the map's unit squared, before the beam: TT, or rows or keys
            TT, EE, BB, TE. Without it the spectrum is estimated, beam included.
        beam: The FWHM in arcmin, or a table of ℓ and B_ℓ, to apply to `cl`.
        noise: White noise of T in µK-arcmin, √2 larger in Q and U. A map that states no unit
            is taken to be in the unit of `noise`.
        variance: Instead of `noise`, that of each pixel: [npix] for T (doubled for Q and U), or
            [3, npix]. With neither, the noise is estimated.
        ivar: Instead of `variance`, its inverse.
        pixel_window: Whether an enmap's pixels average the sky, and `cl` and `beam` leave that out.
        dipole: For the exact fill of a whole sphere: "removed" if the full sky has no monopole or
            dipole, "free" if it may, or "auto", which is "removed" if the seen sky agrees.
        logarithm: Whether to fill the logarithm of the map, as suits dust and synchrotron. The
            default is to do so if that is far nearer Gaussian, and no spectrum or noise is given.
        fill_outside: Whether to fill the outside of an enmap's footprint too.
        pol_mask: The mask of Q and U, if it is not `mask`.
        threshold: See `mask`. Use 0 to keep all of an apodized mask's slope.
        unit: The map's, in place of its own. It matters beside a spectrum or variance with a unit.
        convention: "COSMO" or "IAU", in place of the file's. Results have the input's.
        nest: Whether HEALPix maps are NESTED, in place of the file's ORDERING. So are the results.
        columns: The column, plane or extension to fill, or those of I, Q and U.
        mask_column, pol_mask_column, variance_columns, ivar_column: The same, for those files.
        tolerance: The exact mean's error relative to the map's deviation, roughly.
        max_iterations: A solve that needs more raises ValueError.
        progress: Show bars on standard error during long work.
    """
    if method is None and model is not None:
        method = "network"
    if method not in (*METHODS, None):
        raise ValueError(f"The method must be 'exact', 'network' or 'diffusive', not {method!r}.")
    if method != "network" and model is not None:
        raise ValueError(f"The {method} fill uses no model. Leave out the model or the method.")
    if dipole not in DIPOLES:
        raise ValueError(f"`dipole` must be 'auto', 'free' or 'removed', not {dipole!r}.")
    if not 0 < tolerance <= LOOSEST_TOLERANCE:
        raise ValueError(f"`tolerance` must lie in (0, {LOOSEST_TOLERANCE}], not {tolerance}.")
    require_count(samples, 0)
    if method == "diffusive" and samples > 1:
        raise ValueError(NO_SAMPLES)
    if cl is None and beam is not None and not (is_number(beam) and beam == 0):
        warnings.warn(
            "The beam is not used: the estimated spectrum includes it. Give `cl` to use it.",
            stacklevel=2,
        )
    sky = observed_sky(
        sky,
        mask,
        pol_mask=pol_mask,
        variance=variance,
        ivar=ivar,
        threshold=threshold,
        unit=unit,
        convention=convention,
        nest=nest,
        columns=columns,
        mask_column=mask_column,
        pol_mask_column=pol_mask_column,
        variance_columns=variance_columns,
        ivar_column=ivar_column,
        polarized=method != "network",
    )
    request = Request(
        method, model, check, logarithm, cl, beam, stated_noise(sky, noise), pixel_window,
        fill_outside, dipole, convention is not None, samples, tolerance, max_iterations, progress,
    ).settled(sky)  # fmt: skip
    grid = pixels_to_fill(sky, exact=not request.network_sees_whole_map)
    if sky.seen.all() and grid.size == sky.geometry.size:
        raise ValueError(
            "Nothing is hidden, so there is nothing to fill. Give a mask that is 0 in the holes, "
            "or mark them in the map with NaN or UNSEEN."
        )
    request.require_fits(sky, grid)
    sky = sky.on(grid) if isinstance(grid, Healpix) else sky
    samples = 0 if method == "diffusive" else samples
    return Fill(sky, request.way_to_fill(sky), samples, seed, progress)
