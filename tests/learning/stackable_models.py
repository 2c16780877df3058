"""One small model for each operator that the stacked backend replaces. Each takes 24 features and gives 3 logits."""

import torch
from torch import nn
from torch.nn import functional

FEATURE_COUNT = 24


class Probe(nn.Module):
    """Applies `function(layer, inputs)` to features reshaped to `shape`, and classifies all that it returns."""

    def __init__(self, layer, shape, function=lambda layer, inputs: layer(inputs)):
        super().__init__()
        self.layer, self.shape, self.function = layer, shape, function
        with torch.no_grad():
            self.head = nn.Linear(self.eval().extract_features(torch.zeros(2, FEATURE_COUNT)).shape[1], 3)
        self.train()

    def extract_features(self, inputs):
        return self.function(self.layer, inputs.reshape(-1, *self.shape)).flatten(1)

    def forward(self, inputs):
        return self.head(self.extract_features(inputs))


def read_sequence(layer, inputs):
    outputs, state = layer(inputs if layer.batch_first else inputs.transpose(0, 1))
    parts = [outputs if layer.batch_first else outputs.transpose(0, 1)]
    parts += [tensor.transpose(0, 1) for tensor in (state if isinstance(state, tuple) else [state])]
    return torch.cat([part.flatten(1) for part in parts], 1)


def unroll_cell(cell, inputs):
    state = None
    for step in inputs.unbind(1):
        state = cell(step, state)
    return state[0] + state[1] if isinstance(state, tuple) else state


def attend_with_masks(layer, inputs):
    padding = (inputs[:, :, 0] > 0.5) & (torch.arange(6, device=inputs.device) > 0)
    later = torch.ones(6, 6, dtype=torch.bool, device=inputs.device).triu(1)
    outputs, weights = layer(inputs, inputs[..., :3], inputs[..., :2], key_padding_mask=padding, attn_mask=later)
    return torch.cat([outputs.flatten(1), weights.flatten(1)], 1)


def attend_in_groups(layer, inputs):
    query = layer(inputs).unflatten(2, (4, 2)).transpose(1, 2)
    key = inputs.unflatten(2, (2, 2)).transpose(1, 2)
    return functional.scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True)


def drop_path(layer, inputs):
    keep = inputs.new_empty(len(inputs), 1).bernoulli_(0.7) if layer.training else 0.7
    return inputs + layer(inputs) * keep


def look_up_tokens(layer, inputs):
    return layer((inputs * 2).long().abs().clamp_max(4))


def build_image_layers(*layers):
    return Probe(nn.Sequential(nn.Conv2d(2, 4, 3, padding=1, bias=False), *layers), (2, 4, 3))


DETERMINISTIC = {
    "linear": lambda: Probe(nn.Linear(4, 5), (6, 4)),
    "wide linear": lambda: Probe(nn.Linear(24, 300), (24,)),
    "conv1d": lambda: Probe(nn.Sequential(nn.Conv1d(4, 6, 3, 2, 1), nn.Conv1d(6, 4, 3, 1, "same", groups=2)), (4, 6)),
    "conv2d": lambda: build_image_layers(nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1, groups=2)),
    "conv2d with a bias before pooling": lambda: build_image_layers(nn.Conv2d(4, 5, 1), nn.ReLU(), nn.MaxPool2d(2, 1)),
    "strided pointwise conv2d": lambda: build_image_layers(nn.Conv2d(4, 5, 1, 2)),
    "average pooling": lambda: build_image_layers(nn.AvgPool2d(2, 1), nn.AdaptiveAvgPool2d(1)),
    "pooling 1d": lambda: Probe(
        nn.Sequential(nn.Conv1d(4, 5, 1, bias=False), nn.BatchNorm1d(5), nn.MaxPool1d(3, 2, 1)), (4, 6)
    ),
    "transposed conv2d": lambda: build_image_layers(nn.ConvTranspose2d(4, 2, 2, 2)),
    "adaptive pooling": lambda: build_image_layers(nn.AdaptiveAvgPool2d((3, 2))),
    "batch norm 1d": lambda: Probe(nn.Sequential(nn.Linear(24, 5, False), nn.BatchNorm1d(5)), (24,)),
    "batch norm 2d": lambda: build_image_layers(nn.BatchNorm2d(4)),
    "batch norm without weights": lambda: build_image_layers(nn.BatchNorm2d(4, affine=False)),
    "group norm": lambda: build_image_layers(nn.GroupNorm(2, 4)),
    "layer norm": lambda: Probe(nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.RMSNorm(5)), (6, 4)),
    "embedding": lambda: Probe(nn.Embedding(5, 2, padding_idx=0), (24,), look_up_tokens),
    "gru": lambda: Probe(nn.GRU(4, 3, 2, batch_first=True, bidirectional=True), (6, 4), read_sequence),
    "gru without biases": lambda: Probe(nn.GRU(4, 3, bias=False), (6, 4), read_sequence),
    "lstm": lambda: Probe(nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True), (6, 4), read_sequence),
    "lstm with projection": lambda: Probe(nn.LSTM(4, 5, proj_size=2), (6, 4), read_sequence),
    "elman": lambda: Probe(nn.RNN(4, 3, nonlinearity="relu"), (6, 4), read_sequence),
    "gru cell": lambda: Probe(nn.GRUCell(4, 3), (6, 4), unroll_cell),
    "lstm cell": lambda: Probe(nn.LSTMCell(4, 3), (6, 4), unroll_cell),
    "transformer": lambda: Probe(nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True), (6, 4)),
    "masked attention": lambda: Probe(
        nn.MultiheadAttention(4, 2, kdim=3, vdim=2, batch_first=True), (6, 4), attend_with_masks
    ),
    "grouped-query attention": lambda: Probe(nn.Linear(4, 8), (6, 4), attend_in_groups),
}
RANDOM = {
    "dropout": lambda: Probe(nn.Sequential(nn.Linear(24, 9), nn.Dropout(0.3, inplace=True)), (24,)),
    "channel dropout": lambda: build_image_layers(nn.Dropout2d(0.3)),
    "stochastic depth": lambda: Probe(nn.Linear(24, 24), (24,), drop_path),
    "transformer with dropout": lambda: Probe(nn.TransformerEncoderLayer(4, 2, 8, 0.2, batch_first=True), (6, 4)),
    "gru with dropout": lambda: Probe(nn.GRU(4, 3, 2, dropout=0.3), (6, 4), read_sequence),
}
