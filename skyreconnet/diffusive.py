"""The diffusive fill: each hidden pixel is the mean of its eight neighbours."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from resunet_cmb.common.geometry import Lattice


class DiffusiveFill:
    """The limit of neighbour averaging, solved directly. It is the baseline in our tables.

    That is Laplace's equation, Σ_neighbours (f_j - f_i) = 0, with the seen pixels as its boundary.
    """

    def __init__(self, grid: Lattice, seen: np.ndarray, filled: np.ndarray | None = None) -> None:
        """Hidden pixels that are not `filled` count as beyond the edge."""
        self.seen, self.filled = seen, ~seen if filled is None else filled
        hidden = np.flatnonzero(self.filled)
        neighbours = grid.neighbours(hidden)
        rows, slots = np.nonzero((neighbours >= 0) & (seen | self.filled)[neighbours])
        self.links = sparse.csr_array(
            (np.ones(len(rows)), (rows, neighbours[rows, slots])), shape=(len(hidden), grid.size)
        )
        laplacian = sparse.diags_array(self.links.sum(axis=1)) - self.links[:, hidden]
        self.factors = splu(laplacian.tocsc(), permc_spec="MMD_AT_PLUS_A")

    def __call__(self, values: np.ndarray) -> np.ndarray:
        filled = np.where(self.seen, values, 0.0)
        filled[self.filled] = self.factors.solve(self.links @ filled)
        return filled
