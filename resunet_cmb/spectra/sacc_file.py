"""Band powers as a SACC file, which other codes read. Our responses are tags on its data points."""

from typing import NamedTuple

import numpy as np

from resunet_cmb.common.outputs import PathLike, atomic_write, require_file
from resunet_cmb.spectra.responses import BandModel, Variation

FORMAT_VERSION = 1
_VERSION_KEY = "resunet_cmb_format_version"
_DATA_TYPE = "cl_00"
_QUANTITIES = {"alpha": "generic", "kappa": "cmb_convergence", "tau": "generic"}


class SaccBands(NamedTuple):
    l_min: np.ndarray
    l_max: np.ndarray
    cl: np.ndarray
    covariance: np.ndarray
    fiducial: np.ndarray
    simulations: int
    model: BandModel

    def write(self, path: PathLike) -> None:
        import sacc

        file, model = sacc.Sacc(), self.model
        ell = np.arange(model.windows.shape[1])
        names = ["_".join(map(str, variation)) for variation in model.variations]
        file.metadata |= {_VERSION_KEY: FORMAT_VERSION, "simulations": self.simulations}
        file.metadata |= {
            f"variance_{n}": float(v) for n, v in zip(names, model.variances, strict=True)
        }
        for name in dict.fromkeys(model.field.tolist()):
            own = np.flatnonzero(model.field == name)
            file.add_tracer(
                "Map", name, quantity=_QUANTITIES[name], spin=0, ell=ell, beam=np.ones(len(ell))
            )
            window = sacc.BandpowerWindow(ell, model.windows[own].T)
            for place, band in enumerate(own):
                tags = {f"slope_{n}": s for n, s in zip(names, model.slopes[band], strict=True)}
                tags |= {key: getattr(self, key)[band] for key in ("l_min", "l_max", "fiducial")}
                tags |= {"ell": (self.l_min[band] + self.l_max[band] - 1) / 2, "window_ind": place}
                file.add_data_point(_DATA_TYPE, (name, name), self.cl[band], window=window, **tags)
        file.add_covariance(self.covariance)
        with atomic_write(path) as partial:
            file.save_fits(partial)

    @classmethod
    def read(cls, path: PathLike) -> "SaccBands":
        import sacc

        file = sacc.Sacc.load(str(require_file(path)))
        if _VERSION_KEY not in file.metadata:
            raise ValueError(f"{path} lacks this package's responses. Write it with `to_sacc`.")
        if file.metadata[_VERSION_KEY] > FORMAT_VERSION:
            raise ValueError(f"{path} is from a newer release. Upgrade the package.")

        def column(tag: str) -> np.ndarray:
            return np.array([point[tag] for point in file.data])

        names = [
            key.removeprefix("variance_") for key in file.metadata if key.startswith("variance_")
        ]
        parts = (name.split("_") for name in names)
        model = BandModel(
            field=np.array([point.tracers[0] for point in file.data]),
            windows=np.array(
                [point["window"].weight[:, point["window_ind"]] for point in file.data]
            ),
            variations=tuple(Variation(name, int(low), int(high)) for name, low, high in parts),
            variances=np.array([file.metadata[f"variance_{name}"] for name in names]),
            slopes=np.transpose([column(f"slope_{name}") for name in names]),
        )
        values = file.mean, file.covariance.dense, column("fiducial")
        return cls(
            column("l_min"), column("l_max"), *values, int(file.metadata["simulations"]), model
        )
