"""Models of 6 features and 3 classes that use Python and PyTorch in ways that a trainer could get wrong."""

import random
import tempfile
import threading
from collections import deque
from functools import partial
from types import MethodType

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.bias import causal_upper_left
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint


def build_mlp():
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3))


class Custom(nn.Module):
    """Computes `head(transform(self, stem(x)))`. Tensors in `attributes` become buffers."""

    def __init__(self, transform, **attributes):
        super().__init__()
        self.stem, self.head, self.transform = nn.Linear(6, 6), nn.Linear(6, 3), transform
        for name, value in attributes.items():
            if type(value) is torch.Tensor:
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, x):
        return self.head(self.transform(self, self.stem(x)))


class Adapter:
    def __init__(self, layer):
        self.layer, self.call_count = layer, 0

    def apply(self, _layer, inputs, output):
        self.call_count += self.layer.training
        return output + self.layer(inputs[0]) / (1 + self.call_count)


def build_hooked(create_hook):
    model = build_mlp()
    model[0].adapter = nn.Linear(6, 6)
    model[0].register_forward_hook(create_hook(model[0].adapter))
    return model


def create_counting_hook(adapter):
    call_count = 0

    def hook(layer, inputs, output):
        nonlocal call_count
        call_count += layer.training
        return output + adapter(inputs[0]) * call_count / 4

    return hook


def create_history_hook(adapter):
    def hook(layer, inputs, output, history=[]):  # noqa: B006
        if layer.training:
            history.append(output.detach().mean())
        return adapter(output) + sum(history)

    return hook


def build_script(source):
    namespace = {"nn": nn, "partial": partial, "__name__": "script"}
    exec(
        "layer = nn.Linear(6, 6)\n"
        f"{source}\n"
        "class Net(nn.Linear):\n"
        "    def forward(self, x): return super().forward(apply_layer(x).tanh())\n"
        "model = Net(6, 3)\n"
        "model.layer = layer\n",
        namespace,
    )
    return namespace["model"]


def build_patched(is_method):
    model = build_mlp()
    original = model[0].forward
    model[0].forward = (
        MethodType(lambda self, x: original(x) * self.bias, model[0])
        if is_method
        else (lambda x: original(original(x)))
    )
    return model


def build_compiled_method():
    model = build_mlp()
    model.forward = torch.compile(model.forward, backend="eager")
    return model


def build_backward_hooked(hook_type):
    model, norms = build_mlp(), []

    def scale_gradient(gradient):
        norms.append(float(gradient.norm()))
        return gradient * len(norms) / sum(norms)

    def clip_gradient(parameter):
        parameter.grad.clamp_(-0.01, 0.01)

    if hook_type == "tensor":
        model[0].weight.register_hook(scale_gradient)
    elif hook_type == "accumulation":
        model[0].weight.register_post_accumulate_grad_hook(clip_gradient)
    else:
        model[2].register_full_backward_hook(lambda _layer, gradients, _outputs: (scale_gradient(gradients[0]),))
    return model


def build_checkpointed(use_reentrant):
    block = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.3), nn.Linear(6, 6))
    return Custom(lambda self, h: h + 1e-3 * checkpoint(self.block, h, use_reentrant=use_reentrant), block=block)


def build_wrapped(wrap):
    model = build_mlp()
    wrap(model[0])
    return model


class VersionedLinear(nn.Linear):
    step_count = 0

    def forward(self, x):
        self.step_count += self.training
        return super().forward(x) * min(1, self.step_count / 4)

    def get_extra_state(self):
        return {"step_count": self.step_count}

    def set_extra_state(self, state):
        self.step_count = state["step_count"]


class MergingLora(nn.Linear):
    """Like loralib's layers, `train` returns None."""

    def __init__(self):
        super().__init__(6, 6)
        self.weight.requires_grad_(False)
        self.down, self.up, self.is_merged = nn.Parameter(torch.randn(2, 6)), nn.Parameter(torch.randn(6, 2)), False

    def train(self, mode=True):
        super().train(mode)
        if mode == self.is_merged:
            self.weight.data += (-1 if mode else 1) * self.up.data @ self.down.data
            self.is_merged = not mode

    def forward(self, x):
        return super().forward(x) + (0 if self.is_merged else x @ (self.up @ self.down).T)


def apply_actnorm(self, h):
    if self.training and not self.is_ready:
        self.scale.data.copy_(1 / h.detach().std(0))
        self.is_ready = torch.tensor(True) if torch.is_tensor(self.is_ready) else True
    return h * self.scale


def count_step(self):
    self.step += self.training
    return self.step


def apply_teacher(self, h, period):
    if count_step(self) % period == 0 and self.training:
        self.teacher.weight.data.lerp_(self.stem.weight.data, 0.5)
    return h + self.teacher(h)


def build_teacher(period):
    return Custom(partial(apply_teacher, period=period), teacher=nn.Linear(6, 6).requires_grad_(False), step=0)


def update_late(self, h):
    if count_step(self) > 3 and self.training:
        self.offset.add_(h.detach().mean(0))
    return h - self.offset


def update_late_without_branch(self, h):
    if self.training:
        self.offset = self.offset + (count_step(self) > 3) * h.detach().mean(0)
    return h - self.offset


def grow_queue(self, h):
    if self.training:
        self.queue = torch.cat([self.queue, h.detach()[:1]])
    return h - self.queue.mean(0)


def register_late(self, h):
    if count_step(self) == 3 and self.training:
        self.register_buffer("center", h.detach().mean(0))
    return h if getattr(self, "center", None) is None else h - self.center


def build_none_buffer():
    model = Custom(register_late, step=0)
    model.register_buffer("center", None)
    return model


def shift_buffers(self, h):
    if self.training:
        self.previous, self.current = self.current, h.detach().mean(0)
    return h + self.previous - 2 * self.current


def keep_previous(self, h):
    if self.training:
        self.previous, self.mean = self.mean.detach(), h.detach().mean(0)
    return h - self.previous


def prune_late(self, h):
    if count_step(self) == 4 and self.training:
        self.head.weight.data.view(-1)[::2] = 0
    return h


def freeze_late(self, h):
    if count_step(self) == 2 and self.training:
        self.head.weight.requires_grad_(False)
        self.norm.eval()
    return self.norm(h)


def use_history(self, h):
    if self.training:
        self.history.append(h.detach().mean(0))
    return h - sum(self.history) / 2


def add_input_gradient(self, h):
    with torch.enable_grad():
        h = h if h.requires_grad else h.requires_grad_()
        return h + torch.autograd.grad(self.energy(h).tanh().sum(), h, create_graph=self.training)[0]


def attend(self, h, **options):
    queries = h.view(-1, 2, 3, 1)
    keys = queries[:, :1] if options.get("enable_gqa") else queries
    return functional.scaled_dot_product_attention(queries, keys, keys, **options).flatten(1)


def use_resources(self, h):
    with self.lock:
        self.file.write(b".")
        return h.tanh()


def build_quantised():
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), *build_mlp(), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


def build_noisy(draw_noise, rng=None):
    return Custom(lambda self, h: h * (1 + draw_noise(self.rng)) if self.training else h, rng=rng)


STATELESS_MODELS = {
    "closure": lambda: build_hooked(lambda adapter: lambda _layer, x, y: y + adapter(x[0])),
    "default argument": lambda: build_hooked(lambda adapter: lambda _layer, x, y, a=adapter: y + a(x[0])),
    "partial": lambda: build_hooked(lambda adapter: partial(lambda a, _layer, x, y: y + a(x[0]), adapter)),
    "global layer": lambda: build_script("apply_layer = layer"),
    "global function": lambda: build_script("def apply_layer(x): return layer(x)"),
    "global list": lambda: build_script("layers = [layer]\ndef apply_layer(x): return layers[0](x)"),
    "global partial": lambda: build_script("apply_layer = partial(nn.functional.linear, weight=layer.weight)"),
    "global closure": lambda: build_script("apply_layer = (lambda inner: lambda x: inner(x))(layer)"),
    "global bound method": lambda: build_script("apply_layer = layer.forward"),
    "global helper with data": lambda: build_script(
        "context = {'layer': layer, 'rows': [[n] for n in range(2500)]}\ndef apply_layer(x): return context['layer'](x)"
    ),
    "callable that names a global": lambda: build_script(
        "class Hook:\n def __call__(self, _layer, x, y): return y * layer.bias\n"
        "layer.register_forward_hook(Hook())\napply_layer = layer"
    ),
    "compiled method": build_compiled_method,
    "patched forward": lambda: build_patched(is_method=False),
    "patched method": lambda: build_patched(is_method=True),
    "post-accumulate hook": lambda: build_backward_hooked("accumulation"),
    "reentrant checkpoint": lambda: build_checkpointed(True),
    "non-reentrant checkpoint": lambda: build_checkpointed(False),
    "complex": lambda: Custom(
        lambda self, h: torch.fft.irfft(torch.fft.rfft(h) * self.spectrum),
        spectrum=nn.Parameter(torch.randn(4, dtype=torch.cfloat)),
    ),
    "sparse buffer": lambda: Custom(lambda self, h: (self.edges @ h.T).T, edges=torch.ones(6, 6).triu().to_sparse()),
    "infinite buffer": lambda: Custom(
        lambda self, h: (h[:, None] + self.mask).softmax(2).sum(1), mask=torch.full((6, 6), -torch.inf).triu(1)
    ),
    "weight_norm": lambda: build_wrapped(parametrizations.weight_norm),
    "spectral_norm": lambda: build_wrapped(parametrizations.spectral_norm),
    "orthogonal": lambda: build_wrapped(parametrizations.orthogonal),
    "hook weight_norm": lambda: build_wrapped(nn.utils.weight_norm),
    "prune": lambda: build_wrapped(partial(prune.l1_unstructured, name="weight", amount=0.5)),
    "branch on data": lambda: Custom(
        lambda self, h: self.rare(h) if self.training and h[0, 0] > 0 else h, rare=nn.Linear(6, 6)
    ),
    "unused layer": lambda: Custom(lambda self, h: h, unused=nn.Linear(6, 6)),
    "python randomness": lambda: build_noisy(lambda _rng: random.random()),
    "numpy randomness": lambda: build_noisy(lambda _rng: np.random.rand()),  # noqa: NPY002
    "autograd.grad": lambda: Custom(add_input_gradient, energy=nn.Linear(6, 2)),
    "compiled": lambda: torch.compile(build_mlp(), backend="eager"),
    "fx": lambda: torch.fx.symbolic_trace(build_mlp()),
    "lock and file": lambda: Custom(use_resources, lock=threading.Lock(), file=tempfile.TemporaryFile()),  # noqa: SIM115
    "CausalBias": lambda: Custom(lambda self, h: attend(self, h, attn_mask=causal_upper_left(3, 3))),
    "CausalBias attribute": lambda: Custom(
        lambda self, h: attend(self, h, attn_mask=self.mask), mask=causal_upper_left(3, 3)
    ),
    "enable_gqa": lambda: Custom(partial(attend, enable_gqa=True)),
}

STATEFUL_MODELS = {
    "helper object": lambda: build_hooked(lambda adapter: Adapter(adapter).apply),
    "nonlocal counter": lambda: build_hooked(create_counting_hook),
    "mutable default argument": lambda: build_hooked(create_history_hook),
    "tensor hook": lambda: build_backward_hooked("tensor"),
    "module backward hook": lambda: build_backward_hooked("module"),
    "extra state": lambda: VersionedLinear(6, 3),
    "hook spectral_norm": lambda: build_wrapped(nn.utils.spectral_norm),
    "actnorm, buffer": lambda: Custom(apply_actnorm, scale=nn.Parameter(torch.ones(6)), is_ready=torch.tensor(False)),
    "actnorm, flag": lambda: Custom(apply_actnorm, scale=nn.Parameter(torch.ones(6)), is_ready=False),
    "ema teacher": lambda: build_teacher(1),
    "late ema teacher": lambda: build_teacher(3),
    "late buffer": lambda: Custom(update_late, step=torch.tensor(0), offset=torch.zeros(6)),
    "late buffer, no branch": lambda: Custom(update_late_without_branch, step=torch.tensor(0), offset=torch.zeros(6)),
    "growing buffer": lambda: Custom(grow_queue, queue=torch.zeros(1, 6)),
    "None buffer": build_none_buffer,
    "new buffer": lambda: Custom(register_late, step=0),
    "shifted buffers": lambda: Custom(shift_buffers, current=torch.zeros(6), previous=torch.ones(6)),
    "view of a replaced buffer": lambda: Custom(keep_previous, mean=torch.zeros(6), previous=0),
    "late write through a view": lambda: Custom(prune_late, step=torch.tensor(0)),
    "late freezing": lambda: Custom(freeze_late, step=0, norm=nn.BatchNorm1d(6, affine=False)),
    "deque": lambda: Custom(use_history, history=deque(maxlen=2)),
    "merging lora": lambda: nn.Sequential(MergingLora(), nn.Tanh(), nn.Linear(6, 3)),
    "merged lora": lambda: nn.Sequential(MergingLora(), nn.Tanh(), nn.Linear(6, 3)).eval(),
    "periodic layer": lambda: Custom(
        lambda self, h: h if count_step(self) % 3 else self.rare(h), rare=nn.Linear(6, 6), step=0
    ),
    "torch.Generator": lambda: build_noisy(lambda rng: torch.rand(6, generator=rng), torch.Generator().manual_seed(1)),
    "random.Random": lambda: build_noisy(lambda rng: rng.random(), random.Random(1)),
    "numpy Generator": lambda: build_noisy(lambda rng: rng.random(), np.random.default_rng(1)),
    "numpy RandomState": lambda: build_noisy(lambda rng: rng.rand(), np.random.RandomState(1)),
    "quantisation observers": build_quantised,
}
