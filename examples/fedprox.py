"""FedProx (Li et al., 2020): federated averaging, with each node pulled toward the last average.

fleetlearn compare demo --methods fedavg,examples/fedprox.py:FedProx --set methods.FedProx.mu=0.1
"""

from torch import Tensor

from fleetlearn import Batch, Method, Node, next_round


class FedProx(Method):
    ideal = True  # it uses the ideal link

    mu: float = 0.01
    round_s: float = 15

    async def run(self, node: Node) -> None:
        await node.average(0)
        while True:
            await node.remember(anchor=await node.weights())
            await next_round(node, self.round_s)
            await node.average(len(node.data))

    def loss(self, batch: Batch) -> Tensor:
        drift = batch.weights - batch.state["anchor"][..., : batch.weights.shape[-1]]
        return batch.mean() + self.mu / 2 * drift.square().sum(-1)
