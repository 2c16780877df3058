"""What two live nodes say to each other inside TLS.

A frame is a prefix and then either typed JSON or a piece of a tensor. The prefix is the same in every version, so
any two nodes can tell that they differ. A letter's tensors follow it in pieces, and other frames may come between
those: a long transfer holds up no beacon.
"""

import json
import math
import struct
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from fleetlearn.radio.beacon import PLAN_OFFSETS_S

MAGIC, VERSION = b"FL", 1
PREFIX = struct.Struct("!2sB?I")
"""The magic, the version, whether a piece of a tensor follows, and the length of what follows."""
PIECE_BYTES = 256 * 1024
MAX_JSON_BYTES = 1024 * 1024
MAX_TENSORS = 4096

_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _DTYPES}

_Count = Annotated[int, Field(ge=0, lt=2**62)]
_Text = Annotated[str, Field(max_length=500)]
_Metres = Annotated[float, Field(ge=-1e9, le=1e9)]


class Refused(Exception):
    """What a peer sent is not taken. The `reason` is one word, under which it is counted."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class _Typed(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Hello(_Typed):
    kind: Literal["hello"] = "hello"
    model: _Text
    """A hash of all that two nodes must share for their vectors and samples to mean the same."""
    method: _Text
    projection: _Text
    """What makes metres of degrees; empty for a node that has no degrees."""


class Refusal(_Typed):
    """The last frame of a connection that its sender will not keep."""

    kind: Literal["refusal"] = "refusal"
    detail: _Text


class Whereabouts(_Typed):
    """A beacon, less what the sender's certificate says."""

    kind: Literal["beacon"] = "beacon"
    time_s: float = Field(ge=0, le=1e11)
    bandwidth_bps: float = Field(ge=1, le=1e12)
    busy: bool
    plan: Annotated[list[_Metres], Field(min_length=2 * len(PLAN_OFFSETS_S), max_length=2 * len(PLAN_OFFSETS_S))] | None


class Call(_Typed):
    kind: Literal["call"] = "call"
    chat: _Count
    beacon: Whereabouts


class Answer(_Typed):
    kind: Literal["answer"] = "answer"
    chat: _Count
    beacon: Whereabouts | None
    """None for "busy"."""


class Signal(_Typed):
    """A letter is about to be sent, will not be after all, or ends unfinished; or the chat is over."""

    kind: Literal["sending", "lost", "abandoned", "hangup"]
    chat: _Count | None


class Layout(_Typed):
    dtype: Annotated[str, Field(pattern=f"^({'|'.join(DTYPES)})$")]
    shape: Annotated[list[_Count], Field(max_length=8)]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


class Letter(_Typed):
    """A method's message: to a chat, or else to the mailbox."""

    kind: Literal["letter"] = "letter"
    number: _Count
    chat: _Count | None
    partial: bool
    value: Any
    tensors: Annotated[list[Layout], Field(max_length=MAX_TENSORS)]


class Receipt(_Typed):
    kind: Literal["receipt"] = "receipt"
    number: _Count
    accepted: bool


type Frame = Hello | Refusal | Whereabouts | Call | Answer | Signal | Letter | Receipt
FRAME: TypeAdapter[Frame] = TypeAdapter(Annotated[Frame, Field(discriminator="kind")])


def encoded(frame: Frame) -> bytes:
    text = json.dumps(frame.model_dump(), separators=(",", ":")).encode()  # which keeps a method's NaN
    return PREFIX.pack(MAGIC, VERSION, False, len(text)) + text


def piece_prefix(length: int) -> bytes:
    return PREFIX.pack(MAGIC, VERSION, True, length)
