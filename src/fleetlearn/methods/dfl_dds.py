"""Decentralised federated learning with diversified data sources, as the LbChat paper describes DFL-DDS."""

import numpy as np
from pydantic import Field
from scipy.optimize import minimize_scalar
from scipy.special import rel_entr

from fleetlearn.learning.compression import Sparse
from fleetlearn.methods.fitting import swap_to_fit
from fleetlearn.node import Link, Method, Node
from fleetlearn.radio.beacon import Beacon

type Sources = dict[int, tuple[float, int]]
"""For each node that a model has learnt from: the seconds of its training in the model, and its data size."""

_MOST_SOURCES = 1000


class DflDds(Method):
    """In each round, swap models compressed to fit it, and merge so that all data sources count by their size."""

    round_s: float = Field(60, gt=0, description="Length of the synchronous rounds")

    def priority(self, node: Node, peer: Beacon) -> float:
        met_this_round = node.since_chat_s(peer.node) <= node.time_s % self.round_s
        return 0 if met_this_round else super().priority(node, peer)

    async def chat(self, node: Node, link: Link) -> None:
        peers_sources = await link.swap(self.sources(node))
        model = await swap_to_fit(node, link, self.round_s - node.time_s % self.round_s)
        kept_fraction = int(model.kept.count_nonzero()) / model.kept.numel() if isinstance(model, Sparse) else 1
        share, merged = diversifying_share(self.sources(node), peers_sources, kept_fraction)
        if await node.merge(model, share):
            await node.remember(sources=merged, merged_s=node.time_s)

    def sources(self, node: Node) -> Sources:
        sources: Sources = dict(node.state.get("sources", {}))
        earlier_s = sources.get(node.number, (0, 0))[0]
        sources[node.number] = earlier_s + node.time_s - node.state.get("merged_s", 0), max(1, len(node.data))
        return sources


def diversifying_share(own: Sources, theirs: Sources, kept_fraction: float = 1) -> tuple[float, Sources]:
    """Return the mixing weight that minimises the sources' KL divergence from their data sizes, and the new sources.

    The weight applies only to the `kept_fraction` of entries that the peer sent, so its sources get that much credit.
    """
    known = theirs | own
    sizes = np.array([size for _, size in known.values()])
    mine, peers = (np.array([sources.get(node, (0, 0))[0] for node in known]) + 1e-9 for sources in (own, theirs))

    def divergence(share: float) -> float:
        mixed = (1 - share) * mine / mine.sum() + share * peers / peers.sum()
        return float(rel_entr(mixed, sizes / sizes.sum()).sum())

    share = float(minimize_scalar(divergence, bounds=(0, 1), method="bounded").x)
    mixed_s = mine + kept_fraction * share * (peers - mine)
    nodes = list(known)
    return share, {nodes[n]: (round(mixed_s[n], 4), int(sizes[n])) for n in np.argsort(-mixed_s)[:_MOST_SOURCES]}
