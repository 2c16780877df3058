"""A node's `state_dict` as a safetensors file.

Large constants are stored only in the first node's file, which the others name in their metadata. Entries that
safetensors cannot hold, such as sparse tensors and a module's extra state, are described in the metadata too.
"""

import json
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from fleetlearn.protocol.encoding import flatten, rebuild

MAX_REPEATED_CONSTANT_BYTES = 100_000
_PART_PREFIX = ".fleetlearn."  # No state_dict key starts with a dot.

log = logging.getLogger(__name__)


def serialise_weights(state: Mapping[str, Any], omitted: Collection[str] = (), source_name: str = "") -> bytes:
    """The entries named in `omitted` are left to the file `source_name`, in the same directory."""
    tensors, parts, encoded = dict[str, Tensor](), dict[str, Tensor](), dict[str, Any]()
    for name, value in state.items():
        if name in omitted:
            continue
        if isinstance(value, Tensor) and value.layout == torch.strided and value.dtype != torch.complex128:
            tensors[name] = value.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
            continue
        try:
            encoded[name] = _encode_entry(value, parts)
        except TypeError as error:
            log.warning("The stored weights lack %s. %s", name, error)
    metadata = {"encoded": json.dumps(encoded)} if encoded else {}
    metadata |= {"constants": source_name} if omitted else {}
    return save(tensors | {_PART_PREFIX + name: part for name, part in parts.items()}, metadata or None)


def read_weights(path: Path | str, is_complete: bool = True) -> dict[str, Any]:
    """Return the `state_dict` in the file. With `is_complete`, it includes the constants that another file holds."""
    with safe_open(path, "pt") as file:
        metadata, names = file.metadata() or {}, file.keys()
        state = {name: file.get_tensor(name) for name in names}
    parts = {name.removeprefix(_PART_PREFIX): state.pop(name) for name in names if name.startswith(_PART_PREFIX)}
    state |= {name: _decode_entry(entry, parts) for name, entry in json.loads(metadata.get("encoded", "{}")).items()}
    if "constants" in metadata and is_complete:
        return read_weights(Path(path).with_name(metadata["constants"]), is_complete=False) | state
    return state


def _encode_entry(value: Any, parts: dict[str, Tensor]) -> list[Any]:
    if isinstance(value, Tensor) and value.layout != torch.strided:
        entries = value.detach().to_sparse_coo().coalesce()
        layout = str(value.layout).removeprefix("torch.")
        return ["sparse", flatten([entries.indices(), entries.values(), list(value.shape), layout], parts)]
    if isinstance(value, Tensor):
        return ["complex", flatten(torch.view_as_real(value.resolve_conj()), parts)]
    return ["object", flatten(value, parts)]


def _decode_entry(entry: list[Any], parts: Mapping[str, Tensor]) -> Any:
    encoding, value = entry[0], rebuild(entry[1], parts, {})
    if encoding == "sparse":
        entries = torch.sparse_coo_tensor(*value[:3], check_invariants=True).coalesce()
        return entries.to_sparse(layout=getattr(torch, value[3]))
    return torch.view_as_complex(value) if encoding == "complex" else value
