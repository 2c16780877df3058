"""Letters through the decoder, whole and fuzzed. FLEETLEARN_FUZZ=100000 makes the long form of it."""

import json
import math
import os
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetlearn.learning.compression import top_k
from fleetlearn.learning.samples import Samples
from fleetlearn.live.device.store import SampleStore
from fleetlearn.protocol.decoder import Arrival, Decoder, pieces
from fleetlearn.protocol.frames import (
    DTYPES,
    PIECE_BYTES,
    PREFIX,
    Hello,
    Letter,
    Refused,
    Signal,
    encoded,
    piece_prefix,
)
from fleetlearn.protocol.letters import Letters

LIMIT, CASES = 1_000_000, int(os.environ.get("FLEETLEARN_FUZZ", 5000))


class Pair(NamedTuple):
    left: float
    right: list


def station():
    store = SampleStore([2], False, 3, 32)
    return Letters(store, {"Pair": Pair}, LIMIT), store


def wire(letters, message):
    value, layouts, buffers = letters.write(message)
    letter = Letter(number=0, chat=None, partial=False, value=value, tensors=layouts)
    return [encoded(letter), *(piece_prefix(len(piece)) + piece for buffer in buffers for piece in pieces(buffer))]


def decode(data, letters, step=2**30):
    decoder, found, data = Decoder(LIMIT), [], memoryview(data)
    while data:
        count = min(len(buffer := decoder.buffer()), len(data), step)
        assert 0 < len(buffer) <= 2**20
        buffer[:count], data = data[:count], data[count:]
        if frame := decoder.advance(count):
            found.append(letters.read(frame)[0] if isinstance(frame, Arrival) else frame)
    return found


def mixed(store):
    ids = store.add(np.float32([[1, 2], [3, 4]]), np.array([0, 2]), is_own=True)
    vector = torch.arange(100.0)
    tensors = [torch.ones(2, 3).T.to(dtype) for dtype in DTYPES.values()] + [torch.empty(0, 4), torch.tensor(1.5)]
    return {
        1: Pair(math.inf, [None, "é"]),
        "t": tensors,
        "s": (top_k(vector, 0.5), top_k(vector, 0.02)),
        "d": Samples.of(ids, 2),
    }


@pytest.mark.parametrize("step", [1, 7, 2**30])
def test_a_message_arrives_as_it_was_however_the_bytes_are_cut(step):
    (theirs, their_store), (ours, our_store) = station(), station()
    our_store.add(np.float32([[3, 4]]), np.array([2]), is_own=True)
    sent = mixed(their_store)
    (got,) = decode(b"".join(wire(theirs, sent)), ours, step)
    assert got[1] == sent[1] and type(got[1]) is Pair
    torch.testing.assert_close(got["t"], sent["t"])
    torch.testing.assert_close(list(map(vars, got["s"])), list(map(vars, sent["s"])))
    assert (got["d"].ids.tolist(), got["d"].weights.tolist()) == ([1, 0], [2, 2])  # it had one already
    assert our_store.labelled.x[1].tolist() == [1, 2]


def test_a_sparse_vector_takes_the_bytes_that_the_simulator_charges():
    letters, _ = station()
    for fraction in (0.01, 0.3):
        sparse = top_k(torch.randn(10_000), fraction)
        assert sum(map(len, letters.write(sparse).buffers)) == sparse.nbytes


def test_other_frames_pass_a_long_letter_which_may_be_abandoned():
    letters, _ = station()
    vector, hello = torch.randn(PIECE_BYTES // 2), Hello(model="", method="", projection="")
    head, first, second = wire(letters, vector)
    abandoned = Signal(kind="abandoned", chat=None)
    *frames, got = decode(head + first + encoded(abandoned) + head + first + encoded(hello) + second, letters)
    assert frames == [abandoned, hello] and torch.equal(got, vector)
    with pytest.raises(Refused, match="before the last had ended"):
        decode(head + first + head, letters)


def raw_letter(value, tensors):
    text = json.dumps(
        {"kind": "letter", "number": 0, "chat": None, "partial": False, "value": value, "tensors": tensors}
    )
    sizes = [math.prod(each["shape"]) * DTYPES[each["dtype"]].itemsize for each in tensors]
    return (
        PREFIX.pack(b"FL", 1, False, len(text))
        + text.encode()
        + b"".join(piece_prefix(n) + bytes(n) for n in sizes if n)
    )


@pytest.mark.parametrize(
    ("value", "why"),
    [
        (["Sparse", 2**40, ["tensor", "0"], ["tensor", "1"]], "exceed"),
        (["list", ["tensor", "0"], ["tensor", "0"]], "cannot be read"),
        (["samples", ["array", ["tensor", "1"]], ["array", ["tensor", "0"]]], "never sent"),
        (["Samples", ["tensor", "0"], ["tensor", "2"], ["tensor", "1"]], "this task's shape"),
        (json.loads("[" * 300 + "]" * 300), "not valid"),
    ],
)
def test_a_small_letter_cannot_stand_for_more_than_it_holds(value, why):
    tensors = [
        {"dtype": "float32", "shape": [1]},
        {"dtype": "int64", "shape": [1]},
        {"dtype": "float32", "shape": [1, 3]},
    ]
    with pytest.raises(Refused, match=why):
        decode(raw_letter(value, tensors), station()[0])


def test_damaged_bytes_are_decoded_or_refused():
    letters, store = station()
    good, random, refused = b"".join(wire(letters, mixed(store))), np.random.default_rng(0), 0
    for _ in range(CASES):
        data = bytearray(good)
        for place in random.integers(len(good) - 8, size=random.integers(1, 4)):
            other = random.integers(len(good))
            data[place : place + 1] = [random.bytes(1), b"%d" % random.integers(10), good[other : other + 1], b""][
                other % 4
            ]
        try:
            decode(data, letters)
        except Refused:
            refused += 1
    assert 0 < refused < CASES


_KINDS = ["array", "Sparse", "Samples", "sparse", "samples", "dict", "named", "list", "tuple", "set", "tensor"]
_LEAVES = st.one_of(
    st.sampled_from("012").map(lambda name: ["tensor", name]),
    st.sampled_from([None, True, "Pair", "0", math.nan, {}, []]),
    st.integers(-2, 9) | st.integers(),
)
_VALUES = st.recursive(
    _LEAVES,
    lambda parts: st.builds(lambda kind, rest: [kind, *rest], st.sampled_from(_KINDS), st.lists(parts, max_size=3)),
    max_leaves=6,
)
_LAYOUTS = st.fixed_dictionaries(
    {"dtype": st.sampled_from(list(DTYPES)), "shape": st.lists(st.integers(0, 2), max_size=2)}
)


@settings(max_examples=CASES // 10)
@given(_VALUES, st.lists(_LAYOUTS, min_size=3, max_size=3))
def test_well_framed_nonsense_is_decoded_or_refused(value, tensors):
    with suppress(Refused):
        assert len(decode(raw_letter(value, tensors), station()[0])) == 1
