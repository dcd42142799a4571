"""A whole run of `inpaint`: read the files, fill, and write the result as the input came."""

from dataclasses import dataclass
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from resunet_cmb.common.healpix_files import SEEN_ABOVE
from resunet_cmb.common.spectrum_files import read_spectra
from resunet_cmb.common.units import microkelvin_per
from skyreconnet.grids import Sphere
from skyreconnet.inpainting import Fill, inpaint
from skyreconnet.map_files import MapFile, read_map_file
from skyreconnet.network.storage import model_grid
from skyreconnet.observed import observe
from skyreconnet.pictures import draw_fill

FORMAT_VERSION = 1
_ABOUT = {
    "sample": "A sample has the right power in the holes. For the least error, use --fill mean.",
    "mean": "The mean has the least error but lacks power in the holes. Take no spectra of it.",
}


@dataclass(frozen=True)
class Request:
    """The options of `pipelines.inpaint`, whose help explains them."""

    map: Path
    out: Path
    mask: Path | None = None
    method: str | None = None
    fill: str = "sample"
    samples: int = 1
    std: Path | None = None
    std_samples: int = 100
    seed: int = 0
    columns: list[str] | None = None
    mask_column: str | None = None
    pol_mask: Path | None = None
    threshold: float = SEEN_ABOVE
    cl: Path | None = None
    beam: float | None = None
    noise: float | None = None
    variance: Path | None = None
    variance_columns: list[str] | None = None
    unit: str | None = None
    model: Path | None = None
    degrade: bool = False
    tolerance: float = 1e-4
    max_iterations: int = 3000

    def __post_init__(self) -> None:
        rules = {
            "There is only one mean. Leave out --samples or --fill mean.": (
                self.fill == "mean" and self.samples > 1
            ),
            "--degrade is for --method network. The exact fill works at the map's Nside.": (
                self.degrade and not self.uses_network
            ),
            "--degrade cannot degrade a variance map. Give --noise instead.": (
                self.degrade and self.variance
            ),
            "--variance-columns needs --variance.": self.variance_columns and not self.variance,
            "--mask-column needs --mask.": self.mask_column and not self.mask,
            "--std-samples must be 2 or more.": self.std_samples < 2,
            "--threshold must be 0 or more, and below 1.": not 0 <= self.threshold < 1,
        }
        for message, broken in rules.items():
            if broken:
                raise ValueError(message)
        inputs = self.map, self.mask, self.pol_mask, self.variance, self.cl, self.model
        if {p.resolve() for p in inputs if p} & {p.resolve() for p in self.outputs}:
            raise ValueError("An output would replace one of the inputs. Give it another name.")

    @property
    def uses_network(self) -> bool:
        return self.method == "network" or self.model is not None

    @property
    def picture(self) -> Path:
        return self.out.with_name(self.out.name.removesuffix(".gz")).with_suffix(".png")

    @property
    def outputs(self) -> list[Path]:
        return [self.out, *([self.std] if self.std else []), self.picture]


def fill_file(request: Request) -> None:
    file, seen = _read(request)
    if request.uses_network:
        print("Loading and compiling the network, which takes some seconds.", flush=True)
    fill = inpaint(
        file.values,
        seen,
        samples=int(request.fill == "sample"),
        seed=request.seed,
        method=request.method,
        model=request.model,
        tolerance=request.tolerance,
        max_iterations=request.max_iterations,
        progress=True,
        **_statistics(request, file),
    )
    first = fill.samples[0] if request.fill == "sample" else fill.mean
    scatter = fill.std(request.std_samples) if request.std else None
    cards = _cards(request, fill)
    maps = chain([first], fill.stream(request.samples, first=1))
    file.write(request.out, maps, request.samples, cards)
    if request.std and scatter is not None:
        cards |= {"FILL": "std", "NSAMPLES": (request.std_samples, "behind the scatter")}
        file.write(request.std, [scatter], 1, cards, signed=False)
    title = f"{request.map.name}: {fill.method} fill, {request.fill}"
    draw_fill(request.picture, fill.grid, first, fill.seen, title, request.unit or file.unit)
    print(f"Filled {1 - fill.seen.mean():.1%} of the pixels by the {fill.method} method.")
    print(_ABOUT[request.fill])


def _read(request: Request) -> tuple[MapFile, np.ndarray | None]:
    """Return the map to fill, and which of its pixels were seen."""
    file = read_map_file(request.map, request.columns)
    if request.uses_network and request.columns is None and file.sky and file.values.ndim > 1:
        print("The network fills temperature only, so Q and U are left out.")
        file = read_map_file(request.map, ["I"])
    for path in request.outputs[:-1]:
        file.require_writable_as(path)
    if file.sky:
        print(f"Read {', '.join(file.sky.names)} at Nside {file.sky.nside}.", flush=True)
    mask = request.mask and file.read_mask(request.mask, request.threshold, request.mask_column)
    pol_mask = request.pol_mask and file.read_mask(request.pol_mask, request.threshold)
    if mask is None and pol_mask is None and not request.degrade:
        return file, None
    observed = observe(file.values, mask, pol_mask)
    seen = observed.seen.reshape(observed.shape)
    if request.degrade:
        target = model_grid(request.model)
        spheres = isinstance(target, Sphere) and isinstance(observed.grid, Sphere)
        if spheres and observed.grid.size > target.size:
            print(f"Degraded it to {target}, which the outputs then have.")
            return file.degraded(seen, target), None
    return file, seen


def _statistics(request: Request, file: MapFile) -> dict[str, Any]:
    """Return what the user states of the signal and the noise, in the map's unit."""
    unit = request.unit or file.unit
    stated: dict[str, Any] = {"beam": request.beam}
    if request.noise is not None:
        stated["noise"] = request.noise / microkelvin_per(unit or "uK")
    if request.cl:
        spectra = read_spectra(request.cl)
        factor = (
            (microkelvin_per(spectra.unit) / microkelvin_per(unit or "uK")) if spectra.unit else 1
        )
        stated["cl"] = {name: cl * factor**2 for name, cl in spectra.cl.items()}
    if request.variance:
        stated["variance"] = file.read_variance(request.variance, request.variance_columns, unit)
    return stated


def _cards(request: Request, fill: Fill) -> dict[str, Any]:
    """How the file was made."""
    cards: dict[str, Any] = {
        "CREATOR": f"skyreconnet {version('resunet-cmb')}",
        "FILLVERS": (FORMAT_VERSION, "version of this format"),
        "METHOD": fill.method,
        "FILL": request.fill,
        "NSAMPLES": (request.samples, "maps in this file, one in each extension"),
        "SEED": str(request.seed),
        "HIDDEN": (float(1 - fill.seen.mean()), "fraction of the pixels that was filled"),
        "THRESH": (request.threshold, "seen where the mask is above this"),
        "SPECTRUM": request.cl.name if request.cl else "estimated",
    }
    if request.uses_network:
        cards |= {"MODEL": request.model.name if request.model else "shipped"}
        cards |= {"DEGRADE": request.degrade}
    else:
        cards |= {"TOLERANC": request.tolerance}
    files = {
        "INPUT": request.map,
        "MASK": request.mask,
        "POLMASK": request.pol_mask,
        "VARIANCE": request.variance,
    }
    cards |= {key: path.name for key, path in files.items() if path}
    if request.beam is not None:
        cards["FILLBEAM"] = request.beam, "[arcmin] FWHM applied to the spectrum"
    if request.noise is not None:
        cards["FILLNOIS"] = request.noise, "[uK-arcmin] white noise of T"
    return cards
