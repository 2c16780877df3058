"""The trainer's reference: one model at a time, in ordinary PyTorch."""

import copy

import torch
from torch.nn import functional

from fleetlearn.streams import stream


def train_plainly(problem, ids, node, rates, optimizer="adam", batch_size=8, extra_loss=None, shift=0.0, **options):
    """The module after one step at each of `rates`, on the batches that this node's stream draws from `ids`."""
    model = copy.deepcopy(problem.model).train()
    weights = [weight.detach_().requires_grad_() for weight in model.parameters() if weight.requires_grad]
    optimiser = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[optimizer]
    optimiser = optimiser(weights, lr=1, **options)
    batches, dropout = stream(0, "batches", node), stream(0, "dropout", node)
    for step, rate in enumerate(rates):
        held = ids(step) if callable(ids) else ids
        (x,), y = problem.train.batch(held[(batches.random(batch_size) * len(held)).astype(int)])
        torch.manual_seed(int(dropout.bit_generator.random_raw()) >> 1)
        optimiser.param_groups[0]["lr"] = rate
        optimiser.zero_grad()
        loss = functional.cross_entropy(model(x.contiguous()), y)
        (loss + extra_loss(weights) if extra_loss else loss).backward()
        for weight in weights:
            if weight.grad is not None:
                weight.grad += shift
        optimiser.step()
    return model


def assert_same_model(state, model):
    torch.testing.assert_close(state, dict(model.state_dict()), rtol=1e-3, atol=2e-5)
