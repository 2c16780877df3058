"""The job in Flower's simulation, with as many actors as fit on the cores and no intermediate evaluation.

A first round, which starts the actors, is discarded and not timed.
"""

import peer
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation


def run_fedavg(job: peer.Job, round_count: int) -> None:
    client_app, server_app = ClientApp(), ServerApp()
    path, client_count, thread_count = job.path, len(job.clients), torch.get_num_threads()

    @client_app.train()
    def train_client(message: Message, context: Context) -> Message:
        actor_job = peer.load_job(path)
        torch.set_num_threads(thread_count)
        model = actor_job.model
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        optimizer = torch.optim.SGD(model.parameters(), lr=actor_job.learning_rate)
        actor_job.train_client(int(context.node_config["partition-id"]), model, optimizer)
        content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(content), reply_to=message)

    @server_app.main()
    def run_server(grid: Grid, _context: Context) -> None:
        strategy = FedAvg(fraction_evaluate=0, min_train_nodes=client_count, min_available_nodes=client_count)
        strategy.start(grid, ArrayRecord(job.model.state_dict()), 1)
        job.start_timer()
        result = strategy.start(grid, ArrayRecord(job.model.state_dict()), round_count)
        job.model.load_state_dict(result.arrays.to_torch_state_dict())
        job.send_response()

    init_args = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    backend = {"client_resources": {"num_cpus": thread_count, "num_gpus": 0}, "init_args": init_args}
    run_simulation(server_app, client_app, client_count, backend_config=backend)
    raise SystemExit  # The driver waits for this exit, so that Ray's shutdown overlaps no timing.


if __name__ == "__main__":
    peer.serve_requests(run_fedavg)
