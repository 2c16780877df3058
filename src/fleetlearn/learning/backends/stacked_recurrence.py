"""GRU, LSTM and Elman layers for a stack of nodes, with their cells written as batched matrix products.

A CPU computes each gate as its own contiguous tensor. A GPU computes all gates at once, for PyTorch's fused cells.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fleetlearn.learning.backends.node_stack import NodeStack, suspend_vmap
from fleetlearn.learning.backends.stacked_layers import drop_entries, multiply_weights

type State = tuple[Tensor, ...]
"""The hidden state, and an LSTM's cell state, each `nodes x batch x features`."""


class Cell(NamedTuple):
    gate_count: int
    take_step: Callable[[Sequence[Tensor], State, Sequence[Tensor], Tensor], State]
    """Takes the gates' projected inputs, the state, the gates' recurrent weights, and the recurrent bias."""
    is_fused: bool = False
    """Whether PyTorch has a fused CUDA kernel for it."""


def _step_gru(inputs: Sequence[Tensor], state: State, weights: Sequence[Tensor], bias: Tensor) -> State:
    (hidden,) = state
    if len(inputs) == 1:
        arguments = inputs[0], torch.baddbmm(bias, hidden, weights[0]), hidden
        result = torch.ops.aten._thnn_fused_gru_cell(*(each.flatten(0, 1).to(inputs[0].dtype) for each in arguments))
        return (result[0].view_as(hidden),)
    reset, update = (torch.baddbmm(inputs[gate], hidden, weights[gate]).sigmoid_() for gate in (0, 1))
    candidate = torch.addcmul(inputs[2], reset, torch.baddbmm(bias, hidden, weights[2])).tanh_()
    return (torch.addcmul(candidate, update, hidden - candidate),)


def _step_lstm(inputs: Sequence[Tensor], state: State, weights: Sequence[Tensor], _bias: Tensor) -> State:
    hidden, memory = state
    if len(inputs) == 1:
        arguments = inputs[0], torch.bmm(hidden, weights[0]), memory
        result = torch.ops.aten._thnn_fused_lstm_cell(*(each.flatten(0, 1).to(inputs[0].dtype) for each in arguments))
        return result[0].view_as(memory), result[1].view_as(memory)
    write, forget, candidate, read = (torch.baddbmm(x, hidden, w) for x, w in zip(inputs, weights, strict=True))
    memory = torch.addcmul(forget.sigmoid_() * memory, write.sigmoid_(), candidate.tanh_())
    return read.sigmoid_() * memory.tanh(), memory


def _step_elman(
    activate: Callable[[Tensor], Tensor], inputs: Sequence[Tensor], state: State, weights: Sequence[Tensor], _: Tensor
) -> State:
    return (activate(torch.baddbmm(inputs[0], state[0], weights[0])),)


GRU, LSTM = Cell(3, _step_gru, is_fused=True), Cell(4, _step_lstm, is_fused=True)
TANH, RELU = Cell(1, partial(_step_elman, Tensor.tanh_)), Cell(1, partial(_step_elman, Tensor.relu_))


def run_network(cell: Cell, stack: NodeStack, *arguments: Any) -> Any:
    """`torch.gru` and its siblings, which `nn.RNNBase` calls."""
    if not isinstance(arguments[3], bool):  # A packed sequence has its batch sizes as a second argument.
        return NotImplemented
    input, initial, parameters, has_biases, layer_count, dropout, is_training, is_bidirectional, batch_first = arguments
    initial_states = [stack.unwrap(tensor).unbind(1) for tensor in (initial if cell is LSTM else [initial])]
    parameters, direction_count = list(map(stack.unwrap, parameters)), 1 + is_bidirectional
    count = len(parameters) // (layer_count * direction_count)
    sequence, final_states = stack.unwrap(input.transpose(0, 1) if batch_first else input), []
    with suspend_vmap():
        for layer in range(layer_count):
            if layer and is_training:
                sequence = drop_entries(stack, sequence, dropout)
            outputs = []
            for direction in range(direction_count):
                index = layer * direction_count + direction
                own = parameters[index * count : (index + 1) * count]
                projection = own.pop() if count > 2 + 2 * has_biases else None
                state = tuple(states[index] for states in initial_states)
                steps, state = _run_layer(cell, sequence, state, own, projection, is_reversed=bool(direction))
                outputs.append(steps)
                final_states.append(state)
            sequence = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
        results = [torch.stack(states, 1) for states in zip(*final_states, strict=True)]
    return tuple(map(stack.wrap, (sequence.transpose(1, 2) if batch_first else sequence, *results)))


def run_cell(cell: Cell, stack: NodeStack, input: Tensor, initial: Any, *parameters: Tensor | None) -> Any:
    """`torch.gru_cell` and `torch.lstm_cell`."""
    state = tuple(map(stack.unwrap, initial if cell is LSTM else [initial]))
    weights = [stack.unwrap(tensor) for tensor in parameters if tensor is not None]
    state = _run_layer(cell, stack.unwrap(input).unsqueeze(1), state, weights, None, is_reversed=False)[1]
    return tuple(map(stack.wrap, state)) if cell is LSTM else stack.wrap(state[0])


def _run_layer(
    cell: Cell, sequence: Tensor, state: State, parameters: list[Tensor], projection: Tensor | None, is_reversed: bool
) -> tuple[Tensor, State]:
    """Return the output at each time of `sequence`, which is `nodes x times x batch x features`, and the last state."""
    is_full_precision = not torch.is_autocast_enabled("cpu")  # oneDNN has no bfloat16 LSTM on most CPUs.
    if cell is LSTM and sequence.is_cpu and is_full_precision and projection is None and sequence.shape[1] > 1:
        return _run_fused_lstm(sequence, state, parameters, is_reversed)
    input_weight, hidden_weight, *biases = parameters
    input_bias, hidden_bias = biases or [input_weight.new_zeros(input_weight.shape[:2])] * 2
    part_count = 1 if sequence.is_cuda and cell.is_fused else cell.gate_count
    input_biases, hidden_biases = input_bias.chunk(part_count, 1), hidden_bias.chunk(part_count, 1)
    # The last recurrent bias of a GRU is inside the reset gate's product. All others join the input biases.
    joined_count = part_count - (cell is GRU)
    joined = [bias + hidden_biases[part] if part < joined_count else bias for part, bias in enumerate(input_biases)]
    sequence = sequence.contiguous()
    inputs = [
        multiply_weights(sequence, weight, bias).unbind(1)
        for weight, bias in zip(input_weight.chunk(part_count, 1), joined, strict=True)
    ]
    weights, bias = [weight.mT for weight in hidden_weight.chunk(part_count, 1)], hidden_biases[-1].unsqueeze(1)
    steps, outputs = list(zip(*inputs, strict=True)), []
    for step_inputs in reversed(steps) if is_reversed else steps:
        state = cell.take_step(step_inputs, state, weights, bias)
        if projection is not None:
            state = torch.bmm(state[0], projection.mT), *state[1:]
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if is_reversed else outputs, 1), state


def _run_fused_lstm(
    sequence: Tensor, state: State, parameters: list[Tensor], is_reversed: bool
) -> tuple[Tensor, State]:
    """On a CPU, oneDNN's kernel for one node's LSTM is faster than batched products."""
    columns = (tensor.unbind() for tensor in (sequence.flip(1) if is_reversed else sequence, *state, *parameters))
    results = [
        torch.lstm(inputs, (hidden[None], memory[None]), weights, len(weights) == 4, 1, 0, True, False, False)
        for inputs, hidden, memory, *weights in zip(*columns, strict=True)
    ]
    outputs, hidden, memory = map(torch.stack, zip(*results, strict=True))
    return outputs.flip(1) if is_reversed else outputs, (hidden.squeeze(1), memory.squeeze(1))
