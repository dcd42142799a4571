import numpy as np
import pytest

from resunet_cmb.common.solver import conjugate_gradients


@pytest.mark.parametrize("imaginary", [0, 1j])
def test_it_equals_a_dense_solve_and_reports_its_residual(imaginary):
    real, other = np.random.default_rng(0).normal(size=(2, 31, 30))
    *rows, b = real + imaginary * other
    matrix = np.array(rows) @ np.array(rows).conj().T + np.eye(30)

    def solve(steps):
        diagonal = matrix.diagonal().real
        options = {"tolerance": 1e-10, "max_iterations": steps}
        return conjugate_gradients(lambda x: matrix @ x, b, lambda r: r / diagonal, **options)

    np.testing.assert_allclose(solve(200).x, np.linalg.solve(matrix, b), atol=1e-8)
    early = solve(3)
    np.testing.assert_allclose(early.residual, b - matrix @ early.x, atol=1e-12)
    assert early.error >= 0.999 * np.linalg.norm(early.residual) / np.linalg.norm(b) > 0.01
