"""A random forest of scikit-learn's trees, resampled by location, with compiled prediction."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pysbm.caches import guards
from pysbm.errors import needs_extra
from pysbm.tables.forcing import Floats

with needs_extra("mapping"):
    from sklearn import config_context
    from sklearn.tree import DecisionTreeRegressor

_CELLS = 128


class Grove:
    """Trees that are still growing, with their predictions of the locations that each left out.

    Whole locations are resampled. Otherwise a revisited core would help to predict itself.
    """

    def __init__(
        self, x: NDArray, y: Floats, location: NDArray, settings: Mapping[str, Any], seed: int
    ) -> None:
        self._x, self._y, self._settings = np.ascontiguousarray(x, np.float32), y, settings
        self._location = np.unique(location, return_inverse=True)[1]
        self._resampling, self._splits = np.random.default_rng(seed), np.random.RandomState(seed)
        self._sums, self._counts = np.zeros_like(y), np.zeros(len(y))
        self.trees: list[Any] = []

    def grow(self, size: int) -> Floats:
        """Add trees up to ``size``, and return the out-of-bag predictions."""
        places = self._location.max() + 1
        for _ in range(size - len(self.trees)):
            drawn = np.bincount(self._resampling.integers(places, size=places), minlength=places)
            weights = drawn[self._location].astype(float)
            tree = DecisionTreeRegressor(**self._settings, random_state=self._splits)
            with config_context(skip_parameter_validation=bool(self.trees)):
                tree.fit(self._x, self._y, sample_weight=weights, check_input=False)
            unseen = weights == 0
            self._sums[unseen] += tree.tree_.value[tree.apply(self._x[unseen], False), :, 0]
            self._counts += unseen
            self.trees.append(tree.tree_)
        # A row that every tree has seen gets the mean.
        never = self._counts == 0
        return (self._sums + never[:, None] * self._y.mean(axis=0)) / (self._counts + never)[
            :, None
        ]

    def finished(self, size: int) -> tuple["Forest", Floats]:
        held_out = self.grow(size)
        return Forest(self.trees), held_out


class Forest:
    """Finished trees as flat arrays."""

    def __init__(self, trees: list[Any]) -> None:
        sizes = [tree.node_count for tree in trees]
        self._roots = np.cumsum([0, *sizes[:-1]]).astype(np.int32)
        first = np.repeat(self._roots, sizes)
        left, right, feature, threshold, values = (
            np.concatenate([getattr(tree, name) for tree in trees])
            for name in ("children_left", "children_right", "feature", "threshold", "value")
        )
        self._nodes = np.column_stack([feature, left + first, right + first]).astype(np.int32)
        # Rounded down, so that single precision compares as scikit-learn's double does.
        single = threshold.astype(np.float32)
        self._threshold = np.where(single > threshold, np.nextafter(single, -np.inf), single)
        self._values = np.ascontiguousarray(values[..., 0].T) / len(trees)

    def predict(self, x: NDArray) -> Floats:
        features = np.ascontiguousarray(x.T, np.float32)
        return _add_trees(features, self._roots, self._nodes, self._threshold, self._values).T


@guards.njit()
def _add_trees(
    features: NDArray, roots: NDArray, nodes: NDArray, threshold: NDArray, values: NDArray
) -> Floats:
    """Send neighbouring cells down a tree together: they mostly go the same way.

    Each split that any of them reaches is applied to all, in vector instructions with no branch.
    """
    count = features.shape[1]
    result = np.zeros((len(values), count))
    block = np.empty((len(features), _CELLS), np.float32)
    at, waiting = np.empty(_CELLS, np.uint32), np.empty(_CELLS + 1, np.uint32)
    for first in range(0, count, _CELLS):
        size = min(_CELLS, count - first)
        for row in range(len(features)):
            for cell in range(_CELLS):
                block[row, cell] = features[row, first + min(cell, size - 1)]
        for root in roots:
            at[:], waiting[0], pending = root, root, 1
            while pending:
                pending -= 1
                node = waiting[pending]
                feature, limit = nodes[node, 0], threshold[node]
                if feature < 0:
                    continue
                left, right = np.uint32(nodes[node, 1]), np.uint32(nodes[node, 2])
                ways = np.uint32(0)
                for cell in range(_CELLS):
                    here, below = at[cell] == node, block[np.uint32(feature), cell] <= limit
                    at[cell] = (left if below else right) if here else at[cell]
                    ways = np.uint32(ways | np.uint32((1 if below else 2) if here else 0))
                if ways & 1:
                    waiting[pending], pending = left, pending + 1
                if ways & 2:
                    waiting[pending], pending = right, pending + 1
            for output in range(len(values)):
                leaves, sums = values[output], result[output, first : first + size]
                for cell in range(size):
                    sums[cell] += leaves[at[cell]]
    return result
