"""Which model stands for each experiment in the figures."""

from dataclasses import dataclass, replace
from pathlib import Path

from resunet_cmb.common.instrument import PAPER_BEAMS, Experiment
from resunet_cmb.common.theory import ELL
from resunet_cmb.evaluation.study import Study, open_study
from resunet_cmb.models import Trained, all_shipped, open_model

DEFAULT_SKIES = 240
PAPER_SKIES = 7000
_UNIFORM_LMAX = 45


@dataclass(frozen=True)
class Studies:
    """On periodic patches, as in the paper."""

    four: list[Study]  # one for each experiment
    three: dict[Experiment, Study]  # the user's 3-output networks

    def three_outputs(self, four: Study) -> Study | None:
        """The user's, or the guided network with filters and skies that have no anisotropic α."""
        record = four.trained.record
        if four.patch.experiment in self.three or record.architecture.tapers:
            return self.three.get(four.patch.experiment)
        # The stages still need the longest mode, to correct their first fit of a uniform angle.
        spectra = replace(record.spectra, alpha=record.spectra.alpha * (ELL <= _UNIFORM_LMAX))
        without = replace(record, spectra=spectra, periodic=False)
        return replace(four, trained=Trained(without, four.trained.model))


def study(
    *, models: list[Path], count: int | None, full: bool, seed: int, preset: str | None = None
) -> Studies:
    if preset == "paper":
        models = [Path(str(trained.source)) for trained in all_shipped(preset)]
    count = count or (PAPER_SKIES if full else DEFAULT_SKIES)
    chosen: list[tuple[Experiment, Path | None]] = []
    papers = [Experiment.of(noise) for noise in PAPER_BEAMS]
    for path in models:
        record = open_model(path).record
        chosen += [
            (e, path) for e in [e for e in papers if record.covers(e)] or [record.experiment]
        ]
    studies = [
        open_study(
            e, model=path, count=count, seed=seed, periodic=True, test_count=count if full else None
        )
        for e, path in sorted(chosen, key=lambda pair: pair[0].noise) or [(e, None) for e in papers]
    ]
    four = [one for one in studies if "alpha" in one.distortions]
    if not four:
        raise ValueError("The figures show α, so give a 4-output model besides the 3-output one.")
    return Studies(four, {one.patch.experiment: one for one in studies if one not in four})
