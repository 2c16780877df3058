"""A problem, with its samples dealt to the nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from safetensors import SafetensorError
from torch import nn

from fleetlearn import plugins
from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.learning.memory_order import make_contiguous
from fleetlearn.learning.problem import Problem, Store
from fleetlearn.streams import stream
from fleetlearn.tasks.user_models import copy_for_evaluation, copy_user_model, initialise_lazy_layers
from fleetlearn.weight_files import read_weights

MAX_DATA_BYTES = 8_000_000_000


@dataclass(frozen=True)
class DealtTask:
    problem: Problem
    holdings: list[Array]
    """The training samples that each vehicle starts with."""
    own_tests: list[Array] | None = None
    """The test samples that each vehicle is scored on, where these differ."""
    class_names: Sequence[str] = ()
    arrival_s: Array | None = None
    """When each training sample reaches its node, where the task says."""


def initial_model[Built](build: Callable[[], Built], seed: int) -> Built:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(int(stream(seed, "weights").integers(2**63)))
        return build()


def users_model(
    reference: str, arguments: tuple[object, ...], store: Store, output_shape: tuple[int, ...]
) -> nn.Module:
    """The user's module, or the one that their function builds, once it is seen to fit the data."""
    given = plugins.load(reference, "task.model")
    inputs = make_contiguous(store.batch(np.linspace(0, len(store.groups) - 1, 3).astype(np.int64))[0])
    doing = f"task.model: {reference.rpartition(':')[2]}{arguments}"
    with plugins.blamed(f"{doing} failed", reference):
        model = given if isinstance(given, nn.Module) else given(*arguments)
    if not isinstance(model, nn.Module):
        raise InputError(f"{doing} returned {type(model).__name__}. Return a torch.nn.Module.")
    doing = f"task.model: the model, given a batch of shape {' and '.join(str(tuple(each.shape)) for each in inputs)},"
    with plugins.blamed(f"{doing} failed", reference), torch.no_grad():
        initialise_lazy_layers(model := copy_user_model(model), inputs)
        outputs = copy_for_evaluation(model)(*inputs)
    shape = tuple(outputs.shape) if isinstance(outputs, torch.Tensor) else type(outputs).__name__
    if shape != (3, *output_shape):
        raise InputError(f"{doing} gave {shape}. It must give a tensor of shape {(3, *output_shape)}.")
    check_trainable(model, reference)
    return model


def check_trainable(model: nn.Module, reference: str) -> None:
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError(f"The model of {reference} has no weights to train. Leave some with requires_grad set.")


def load_weights(model: nn.Module, path: str) -> None:
    try:
        given = read_weights(path)
    except SafetensorError as error:
        raise InputError(
            f"task.weights: {path} is not a .safetensors file, and pickles such as .pt are never opened. "
            "Save it with safetensors.torch.save_model(model, path)."
        ) from error
    own = model.state_dict(keep_vars=True)
    tied = {id(own[name]): tensor for name, tensor in given.items() if name in own}  # save_model keeps one name of each
    given = {name: value for name, value in own.items() if not isinstance(value, torch.Tensor)} | given
    try:
        model.load_state_dict({name: tied[id(tensor)] for name, tensor in own.items() if id(tensor) in tied} | given)
    except RuntimeError as error:
        raise InputError(f"task.weights: {path} does not fit the model. {' '.join(str(error).split())}") from error
