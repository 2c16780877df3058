"""Stand-ins for a GPU on hosts that have none. They compute on the CPU, and enforce a GPU's rules."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
ACCEPT_HOST_TENSORS = (aten.copy_.default, aten.index.Tensor, aten.index_put_.default)


class DeviceTensor(torch.Tensor):
    """A tensor on the `meta` device that has values."""

    __slots__ = ("inner",)
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device="meta", **layout)
        self.inner = inner
        return self

    @property
    def data(self):
        return DeviceTensor(self.inner.data)

    @data.setter
    def data(self, value):
        torch.Tensor.data.__set__(self, value)
        self.inner = value.inner

    def data_ptr(self):
        return self.inner.data_ptr()

    def numpy(self, force=False):
        assert force, "a tensor on a device has no NumPy array"
        return self.inner.detach().numpy()

    def tolist(self):
        return self.inner.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return EmulatedDevice().__torch_dispatch__(func, types, args, kwargs)


class EmulatedDevice(TorchDispatchMode):
    """Rejects operations that mix tensors of the host and of the device."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        is_on_device = any(isinstance(each, DeviceTensor) for each in tensors)
        if is_on_device and func not in ACCEPT_HOST_TENSORS:
            assert all(isinstance(each, DeviceTensor) or not each.ndim for each in tensors), f"{func} got a host tensor"
        if kwargs.get("device") is not None:
            is_on_device, kwargs["device"] = torch.device(kwargs["device"]).type == "meta", "cpu"
        inner_args, inner_kwargs = tree_map_only(DeviceTensor, lambda each: each.inner, (args, kwargs))
        result = func(*inner_args, **inner_kwargs)
        if func._schema.is_mutable and isinstance(result, torch.Tensor):
            return args[0]
        return tree_map_only(torch.Tensor, DeviceTensor, result) if is_on_device else result


class EmulatedGraph(TorchDispatchMode):
    """Like a CUDA graph, a replay repeats the captured kernels on the same memory, and runs no Python of the step."""

    def __init__(self):
        super().__init__()
        self._calls = []

    def capture_begin(self):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or func is aten._unsafe_view.default):
            self._calls.append((func, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))))
        return result

    def replay(self):
        for func, args, kwargs, result in self._calls:
            for target, value in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(target, torch.Tensor) and not func._schema.is_mutable:
                    target.copy_(value)


def emulate_cuda_graphs(monkeypatch):
    stream = SimpleNamespace(wait_stream=lambda _other: None)
    replacements = {
        "CUDAGraph": EmulatedGraph,
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": lambda _stream: nullcontext(),
        "get_rng_state": torch.get_rng_state,
        "set_rng_state": torch.set_rng_state,
        "mem_get_info": lambda: (1, 1),
        "set_sync_debug_mode": lambda _mode: None,
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
