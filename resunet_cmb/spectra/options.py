"""What the user asked of a calibration, checked before any work starts."""

from typing import Any, NamedTuple

from resunet_cmb.spectra.bands import checked_edges
from resunet_cmb.survey.companions import NoiseMaps

_SIMULATIONS, _FEWEST_SIMULATIONS = 100, 10


class SpectraOptions(NamedTuple):
    """None is the default, or whatever a calibration's file has."""

    edges: Any
    simulations: Any
    seed: Any
    noise_maps: str | None  # their digest

    @classmethod
    def of(
        cls, edges: Any, simulations: int | None, seed: int | None, noise: NoiseMaps | None
    ) -> "SpectraOptions":
        if simulations is not None:
            require_enough(simulations, "simulations")
        if noise is not None:
            require_enough(len(noise), "noise_maps")
            simulations = simulations or len(noise)
            if simulations > len(noise):  # noise that came twice would pass for a mean field
                raise ValueError(
                    f"{simulations} `simulations` need as many `noise_maps`, not {len(noise)}."
                )
        edges = None if edges is None else list(checked_edges(edges))
        return cls(edges, simulations, seed, None if noise is None else noise.digest)

    def with_defaults(self) -> "SpectraOptions":
        count, seed = self.simulations or _SIMULATIONS, self.seed or 0
        return self._replace(edges=self.edges or [], simulations=count, seed=seed)

    def difference(self, stored: "SpectraOptions") -> str:
        """The first option that was given and is not as stored, with the stored value."""
        for name, given, was in zip(self._fields, self, stored, strict=True):
            if given is not None and given != was:
                return f"other `{name}`" + ("" if name == "noise_maps" else f", {was}")
        return ""


def require_enough(count: int, option: str) -> None:
    if count < _FEWEST_SIMULATIONS:
        raise ValueError(f"Spectra need {_FEWEST_SIMULATIONS} or more `{option}`, not {count}.")
