"""Attention for a stack of nodes."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fleetlearn.learning.backends.node_stack import NodeStack
from fleetlearn.learning.backends.stacked_layers import apply_linear, drop_entries


def apply_attention(
    stack: NodeStack,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if attn_mask is not None and type(attn_mask) not in (Tensor, torch.nn.Parameter):
        return NotImplemented  # A subclass such as `CausalBias` defines its own operator.
    if enable_gqa:
        key, value = (tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3) for tensor in (key, value))
    is_fused = query.is_cpu and not dropout_p and attn_mask is None  # A GPU's fused gradient is not deterministic.
    if is_fused and query.ndim == 4 and query.shape[0] == key.shape[0] == value.shape[0]:
        query, key, value = (stack.unwrap(tensor).flatten(0, 1) for tensor in (query, key, value))
        outputs = functional.scaled_dot_product_attention(query, key, value, is_causal=is_causal, scale=scale)
        return stack.wrap(outputs.unflatten(0, (stack.size, -1)))
    scores = query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.mT
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is None:
        weights = stack.unwrap(scores).softmax(-1)
    else:
        scores = scores + attn_mask if attn_mask.is_floating_point() else scores.where(attn_mask, -math.inf)
        weights = torch.ops.aten._safe_softmax(stack.unwrap(scores), -1)  # A fully masked row gives 0, not NaN.
    return stack.wrap(drop_entries(stack, weights, dropout_p)) @ value


def apply_multi_head_attention(
    stack: NodeStack,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    **options: Any,
) -> Any:
    """This computes batch first, and returns no attention weights unless they are requested."""
    is_static = options.get("static_k") is not None or options.get("static_v") is not None
    if query.ndim != 3 or bias_k is not None or bias_v is not None or add_zero_attn or is_static:
        return NotImplemented
    if query is key is value and in_proj_weight is not None:
        joined = stack.unwrap(_project(stack, query.transpose(0, 1), in_proj_weight, in_proj_bias))
        heads = joined.view(*joined.shape[:3], 3, num_heads, -1).unbind(3)
        query, key, value = (stack.wrap(tensor.transpose(2, 3)) for tensor in heads)
    else:
        weights = [options[f"{x}_proj_weight"] for x in "qkv"] if in_proj_weight is None else in_proj_weight.chunk(3)
        biases = [None] * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
        query, key, value = (
            _project(stack, tensor.transpose(0, 1), weight, bias).unflatten(2, (num_heads, -1)).transpose(1, 2)
            for tensor, weight, bias in zip((query, key, value), weights, biases, strict=True)
        )
    mask, dropout_p = _combine_masks(options, num_heads, query.dtype), dropout_p * options.get("training", True)
    attention = None
    if options.get("need_weights", True):
        scores = query * query.shape[-1] ** -0.5 @ key.mT
        probabilities = stack.unwrap(scores if mask is None else scores + mask).softmax(-1)
        attention = stack.wrap(drop_entries(stack, probabilities, dropout_p))
        outputs = attention @ value
        attention = attention.mean(1) if options.get("average_attn_weights", True) else attention
    else:
        outputs = apply_attention(stack, query, key, value, mask, dropout_p)
    outputs = _project(stack, outputs.transpose(1, 2).flatten(2), out_proj_weight, out_proj_bias)
    return outputs.transpose(0, 1), attention


def _project(stack: NodeStack, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs = apply_linear(stack, inputs, weight, bias)
    return functional.linear(inputs, weight, bias) if outputs is NotImplemented else outputs


def _combine_masks(options: dict[str, Any], head_count: int, dtype: torch.dtype) -> Tensor | None:
    """Return one additive mask that broadcasts to `batch x heads x queries x keys`."""
    masks = []
    if (mask := options.get("attn_mask")) is not None:
        masks.append(mask.unflatten(0, (-1, head_count)) if mask.ndim == 3 else mask)
    if (mask := options.get("key_padding_mask")) is not None:
        masks.append(mask[:, None, None])
    masks = [m if m.is_floating_point() else torch.zeros_like(m, dtype=dtype).masked_fill(m, -math.inf) for m in masks]
    return sum(masks[1:], masks[0]) if masks else None
