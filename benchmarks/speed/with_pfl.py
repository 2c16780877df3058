"""The job in pfl, with no intermediate evaluation. The WORLD_SIZE processes divide the clients among them."""

import os
from functools import partial
from unittest import mock

import peer
import torch
from torch import distributed

RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
if WORLD_SIZE > 1:
    # pfl would select NCCL on a GPU host, which rejects several processes on one device. Gloo accepts them.
    distributed.init_process_group("gloo", os.environ["RENDEZVOUS_URL"], rank=RANK, world_size=WORLD_SIZE)
    os.environ |= {"TORCHELASTIC_RUN_ID": "benchmark", "LOCAL_RANK": "0"}

with mock.patch.object(distributed, "init_process_group"):  # pfl calls it on import
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.data.sampling import get_user_sampler
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.model.pytorch import PyTorchModel


def run_fedavg(job: peer.Job, round_count: int) -> None:
    os.environ["PFL_PYTORCH_DEVICE"] = job.device
    job.model.loss = partial(peer.compute_loss, job.model)
    job.model.metrics = lambda *_batch, **_options: {}
    model = PyTorchModel(job.model, torch.optim.SGD, torch.optim.SGD(job.model.parameters(), lr=1))
    sampler = get_user_sampler("minimize_reuse", list(range(len(job.clients))))
    clients = FederatedDataset(lambda client_id: Dataset(job.sample_batches(client_id)), sampler)
    if WORLD_SIZE > 1:
        distributed.all_reduce(torch.zeros(1))  # a barrier that involves no device
    job.start_timer()
    FederatedAveraging().run(
        NNAlgorithmParams(round_count, round_count + 1, len(job.clients), None),
        SimulatedBackend(clients, clients),
        model,
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=job.learning_rate, local_batch_size=peer.BATCH_SIZE),
        NNEvalHyperParams(local_batch_size=None),
        send_metrics_to_platform=False,
    )
    if RANK == 0:
        job.send_response()


if __name__ == "__main__":
    peer.serve_requests(run_fedavg)
