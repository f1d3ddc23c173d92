"""Changes to the set of a network's kernels that leave its other kernels as they are."""

from dataclasses import replace

import numpy as np

from mdnreg._mdn.adaptive.architecture import Architecture
from mdnreg._utils.types import Array


class KernelEditor:
    """Holds the output layer with one row of weights for each block and kernel.

    A split adds a column to the kernel basis: the difference between the two children. Its weights
    start at zero and have a prior of their own, so the children share their dependence on the
    inputs until the evidence supports a difference.
    """

    def __init__(self, architecture: Architecture, weights: Array) -> None:
        self._architecture, head = architecture, architecture.head
        self._blocks = architecture.split_by_block(weights)
        self._basis, self._n_split_columns = head.kernel_basis, head.n_split_columns
        outputs = self._blocks[len(architecture.hidden_sizes)]
        # The logits have no weights for the constant column.
        outputs = np.vstack([np.zeros(outputs.shape[1]), outputs])
        self._rows = self._basis @ outputs.reshape(-1, head.n_kernels, outputs.shape[1])
        # For each block of parameters, its index in `_rows`. Spherical scales share one.
        self._owners = np.r_[0, (head.block_starts[1:] + 1) // head.n_kernels]
        # For each current kernel, the index that it or its parent had at first.
        self.origins = list(range(head.n_kernels))

    def shift_biases(self, index: int, shifts: Array) -> None:
        """Add `shifts`, one for each block of parameters, to the kernel at `index`."""
        self._rows[:, index, -1] += np.bincount(self._owners, shifts) / np.bincount(self._owners)

    def split_kernel(self, origin: int, shifts: Array) -> None:
        """Replace a kernel by two, whose biases differ from its own by the rows of `shifts`."""
        index = self.origins.index(origin)
        order = np.insert(np.arange(len(self.origins)), index, index)
        column = np.zeros(len(order))
        column[index : index + 2] = np.sqrt(0.5), -np.sqrt(0.5)
        self._basis = np.column_stack([self._basis[order], column])
        self._rows = self._rows[:, order]
        self._n_split_columns += 1
        self.origins.insert(index, origin)
        for offset, child_shifts in enumerate(shifts):
            self.shift_biases(index + offset, child_shifts)

    def remove_kernel(self, origin: int) -> None:
        index = self.origins.index(origin)
        # The determinant of what remains is proportional to this entry of the inverse.
        column = 1 + np.abs(np.linalg.inv(self._basis)[1:, index]).argmax()
        self._n_split_columns -= int(column >= len(self._basis) - self._n_split_columns)
        self._basis = np.delete(np.delete(self._basis, index, axis=0), column, axis=1)
        self._rows = np.delete(self._rows, index, axis=1)
        del self.origins[index]

    def build_network(self) -> tuple[Architecture, Array]:
        """Return the new architecture and its weights."""
        head = self._architecture.head
        head = replace(
            head,
            n_adaptive_kernels=len(self._basis) - len(head.point_masses),
            edited_basis=np.ascontiguousarray(self._basis),
            n_split_columns=self._n_split_columns,
        )
        outputs = np.linalg.solve(self._basis, self._rows).reshape(-1, self._rows.shape[2])[1:]
        blocks = self._blocks.copy()
        blocks[len(self._architecture.hidden_sizes)] = outputs
        weights = np.concatenate([block.ravel() for block in blocks])
        return replace(self._architecture, head=head), weights
