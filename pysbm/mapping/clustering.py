"""Cores that lie in clusters: which to hold out together, and how much less they tell."""

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import fcluster, ward
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import ks_2samp, wasserstein_distance

from pysbm.tables.forcing import Floats

FEWEST_GROUPS = 5
_MOST_POINTS, _MOST_LEAVES, _CUTS = 600, 3000, 30
_SPATIAL_SHARES = np.array([0.0, 0.15, 0.3, 0.5, 0.7, 0.9])
# As shares of the distance across the area.
_RANGES = np.geomspace(0.005, 0.3, 8)


class Design:
    """How the locations of some profiles lie in an area.

    Parameters
    ----------
    places, area
        ``x, y`` of the locations, and of points spread over the area.
    location
        That of each profile.

    Attributes
    ----------
    groups
        The neighbourhood of each profile.
    worth
        How many neighbourhoods of one size would tell as much as these.
    """

    def __init__(self, places: Floats, location: NDArray[np.intp], area: Floats) -> None:
        self._places, self._location, self._area = places, location, area
        self._group = _neighbourhoods(places, area)
        self._leverage = np.bincount(self._group) / len(places)
        self.groups, self.worth = self._group[location], 1 / np.square(self._leverage).sum()

    def spread(self, errors: Floats) -> Floats:
        """Return the standard error of each row's sum over the profiles, as if at random places."""
        return np.linalg.norm([np.bincount(self._location, row) for row in errors], axis=1)

    def effect(self, errors: Floats) -> float:
        """Return the variance of the errors' mean about the area's, over that of a random sample.

        The scatter between neighbourhoods misses the error of one that dominates the mean, and a
        variogram may have the wrong shape, so the larger counts. An even grid earns no credit.
        """
        errors = np.bincount(self._location, errors)
        if not np.ptp(errors):
            return 1.0
        errors = (errors - errors.mean()) / errors.std(ddof=1)
        scatter = (np.bincount(self._group, errors) ** 2 / (1 - self._leverage)).sum() / len(errors)
        return max(1.0, scatter, _by_variograms(errors, self._places, self._area))


def _neighbourhoods(places: Floats, area: Floats) -> NDArray[np.intp]:
    """Group places so that each is as far from the other groups as the area is from any place.

    A core that is predicted without its group then errs as much as a cell of the map. Places
    that are spread at random, or more evenly, stay alone.
    """
    tree, alone = KDTree(places), np.arange(len(places))
    wanted, nearest = tree.query(area)[0], tree.query(places, k=2)[0][:, 1]
    if len(places) <= FEWEST_GROUPS or ks_2samp(nearest, wanted, "greater").pvalue > 0.05:
        return alone
    leaves, leaf = _thinned(places)
    merges, probes = ward(leaves), alone[:: -(-len(places) // _MOST_POINTS)]
    distances = cdist(places[probes], places)

    def mismatch(group: NDArray[np.intp]) -> float:
        apart = np.where(group[probes, None] == group, np.inf, distances).min(axis=1)
        return wasserstein_distance(apart, wanted)

    counts = np.unique(np.geomspace(FEWEST_GROUPS, len(leaves), _CUTS).round())
    cuts = [fcluster(merges, count, "maxclust")[leaf] - 1 for count in counts]
    return min([alone, *(cut for cut in cuts if cut.max() + 1 >= FEWEST_GROUPS)], key=mismatch)


def _thinned(places: Floats) -> tuple[Floats, NDArray[np.intp]]:
    """Round places until few enough are distinct for Ward's method, whose cost is quadratic."""
    step = 0.01
    while True:
        leaves, leaf = np.unique(np.rint(places / step), axis=0, return_inverse=True)
        if len(leaves) <= _MOST_LEAVES:
            return leaves, leaf
        step *= 1.5


def _by_variograms(errors: Floats, places: Floats, area: Floats) -> float:
    """Average the effect over exponential variograms, by their restricted likelihood."""
    count = len(errors)
    chosen = np.random.default_rng(0).permutation(count)[:_MOST_POINTS]
    errors, places, n = errors[chosen], places[chosen], len(chosen)
    across = np.hypot(*np.ptp(np.vstack([area, places]), axis=0))
    distances = [cdist(a, b) for a, b in ((places, places), (places, area), (area, area))]
    share, likelihoods, effects = _SPATIAL_SHARES, [], []
    for reach in across * _RANGES:
        among, between, within = (np.exp(-distance / reach) for distance in distances)
        values, vectors = np.linalg.eigh(among)
        inverse = 1 / (1 - share[:, None] + share[:, None] * values)
        e, one = errors @ vectors, vectors.sum(axis=0)
        precision = inverse @ one**2
        variance = (inverse @ e**2 - (inverse @ (e * one)) ** 2 / precision) / (n - 1)
        logs = (n - 1) * np.log(variance) - np.log(inverse).sum(axis=1) + np.log(precision)
        pairs = (
            (count - 1) / count * _off_diagonal(among) - 2 * between.mean() + _off_diagonal(within)
        )
        likelihoods.append(-logs / 2)
        effects.append(variance * (1 + count * share * pairs))
    return float(softmax(np.ravel(likelihoods)) @ np.ravel(effects))


def _off_diagonal(correlations: Floats) -> float:
    n = len(correlations)
    return (correlations.sum() - n) / (n * (n - 1)) if n > 1 else 1.0
