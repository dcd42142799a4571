import numpy as np
import pytest

from tests.helpers import GRID, scores_of


def test_scores_of_a_known_bias_and_noise():
    truth, noise = np.random.default_rng(0).standard_normal((2, 64, *GRID.shape))
    scores, edges = scores_of(truth, 0.25 * (truth + 0.5 * noise)), (500, 1500, 3000)
    np.testing.assert_allclose(scores.bias("field", edges).value, 4, 0.02)
    measured = scores.noise("field", edges)
    assert np.all(abs(measured.value - 0.25 * GRID.step**2) < 4 * measured.error)
    assert np.all(measured.error < 0.03 * measured.value)
    assert scores.r_squared("field") == pytest.approx(1 - 0.75**2 - 0.125**2, 0.01)
