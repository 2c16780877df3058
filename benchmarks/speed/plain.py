"""Federated averaging as one would write it in plain PyTorch: one client after another."""

import peer
import torch


def run_fedavg(job: peer.Job, round_count: int) -> None:
    optimizer = torch.optim.SGD(job.model.parameters(), lr=job.learning_rate)
    tensors = peer.get_float_state(job.model)
    job.start_timer()
    for _ in range(round_count):
        average, sums = [tensor.clone() for tensor in tensors], [torch.zeros_like(tensor) for tensor in tensors]
        for client_id in range(len(job.clients)):
            torch._foreach_copy_(tensors, average)
            job.train_client(client_id, job.model, optimizer)
            torch._foreach_add_(sums, tensors, alpha=1 / len(job.clients))
        torch._foreach_copy_(tensors, sums)
    job.send_response()


if __name__ == "__main__":
    peer.serve_requests(run_fedavg)
