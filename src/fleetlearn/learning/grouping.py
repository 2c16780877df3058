"""Groups of nodes, from how each scores the others."""

from collections.abc import Mapping

import numpy as np
from scipy.cluster.hierarchy import cut_tree, fcluster, linkage
from scipy.spatial.distance import squareform


def find_groups(scores: Mapping[int, Mapping[int, float]], count: int | None, most_distance: float) -> list[list[int]]:
    """Average linkage on `1 - score / own score`, symmetrised: into `count` groups, or else up to `most_distance`.

    A score that is missing counts as 0.
    """
    nodes = sorted(scores)
    if len(nodes) == 1:
        return [nodes]
    likeness = np.array([[scores[node].get(other, 0) / scores[node][node] for other in nodes] for node in nodes])
    distance = np.maximum(0, 1 - likeness)  # or one node's high score would cancel the other's low one
    tree = linkage(squareform((distance + distance.T) / 2, checks=False), "average")
    labels = cut_tree(tree, min(count, len(nodes)))[:, 0] if count else fcluster(tree, most_distance, "distance")
    return sorted([nodes[place] for place in np.flatnonzero(labels == label)] for label in np.unique(labels))
