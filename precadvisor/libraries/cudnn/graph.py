"""A forward convolution through cuDNN's graph interface, as PyTorch builds it.

The older cudnnConvolutionForward is shorter to call, but its choice of kernel can be ten times slower.
"""

import ctypes
import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from ctypes import byref, c_double, c_float, c_int, c_int64, c_void_p
from functools import cache, lru_cache
from itertools import islice
from typing import Any, NamedTuple

from precadvisor.runners.locate import load_nvidia
from precadvisor.runners.nvidia import LibraryError
from precadvisor.runners.routine import OPERAND_ALIGNMENT, Routine
from precadvisor.workloads.base import Shape
from precadvisor.workloads.conv2d import Conv2d

# From cudnn_graph.h. Descriptor kinds:
_CONVOLUTION, _ENGINE, _CONFIG, _HEURISTICS, _PLAN, _FORWARD, _GRAPH, _PACK, _TENSOR = (
    1,
    2,
    3,
    4,
    5,
    10,
    15,
    16,
    17,
)
_CROSS_CORRELATION = 1
_INSTANT, _FALLBACK = 0, 2
_TENSOR_CORES, _NARROWS_INPUTS = 0, 1
_MOST_CONFIGS = 64
_KEPT_PACKS = 16
_PLANNING_SECONDS = 2  # Some kernels are compiled while they are planned.
_X, _W, _Y = 1, 2, 3


class _Type(NamedTuple):
    """A cuDNN attribute type, with its ctypes equivalent."""

    code: int
    ctype: Any


_HANDLE, _DATA_TYPE, _INT = _Type(0, c_void_p), _Type(1, c_int), _Type(3, c_int64)
_FLOAT, _DOUBLE, _POINTER = _Type(4, c_float), _Type(5, c_double), _Type(6, c_void_p)
_MODE, _HEURISTIC_MODE, _NOTE, _DESCRIPTOR = (
    _Type(7, c_int),
    _Type(8, c_int),
    _Type(11, c_int),
    _Type(15, c_void_p),
)


def call(function: str, *arguments: object) -> None:
    """Call a cuDNN function, and raise `MemoryError` or `LibraryError` if it fails."""
    cudnn = load_nvidia("cudnn")
    if status := getattr(cudnn, function)(*arguments):
        cudnn.cudnnGetErrorString.restype = ctypes.c_char_p
        name = cudnn.cudnnGetErrorString(status).decode()
        raise (MemoryError if "ALLOC" in name else LibraryError)(f"{function} returned {name}")


def create(function: str, *before: int) -> c_void_p:
    """Call a cuDNN creation function with the arguments `before` its output, and return the new handle.

    It is freed when the process exits.
    """
    made = c_void_p()
    call(function, *before, byref(made))
    return made


def handle(ordinal: int) -> c_void_p:
    """Return the calling thread's cuDNN handle for a GPU. Two threads must not use one at once."""
    return _handle_of(threading.get_ident(), ordinal)


@cache
def _handle_of(thread: int, ordinal: int) -> c_void_p:
    """Create one handle for each thread and GPU."""
    return create("cudnnCreate")


def _new_descriptor(kind: int) -> c_void_p:
    """Create a backend descriptor of this kind, with no attributes set."""
    return create("cudnnBackendCreateDescriptor", kind)


def _build_descriptor(kind: int, **attributes: tuple[int, _Type, Any]) -> c_void_p:
    """Create a backend descriptor, set its attributes and finalise it.

    Each attribute is (its number, its type, one or more values). The keywords only label them.
    """
    descriptor = _new_descriptor(kind)
    for number, (code, ctype), value in attributes.values():
        values = value if isinstance(value, Sequence) else [value]
        array = (ctype * len(values))(*values)
        call("cudnnBackendSetAttribute", descriptor, number, code, c_int64(len(values)), array)
    call("cudnnBackendFinalize", descriptor)
    return descriptor


def _get_attribute(descriptor: c_void_p, number: int, kind: _Type, room: Sequence[Any]) -> list[Any]:
    """Return the values of a descriptor's attribute. `room` has a placeholder for each possible value."""
    count, array = c_int64(), (kind.ctype * len(room))(*room)
    call("cudnnBackendGetAttribute", descriptor, number, kind.code, c_int64(len(room)), byref(count), array)
    return list(room if kind is _DESCRIPTOR else array)[: count.value]


def _tensor(identifier: int, shape: Shape, data_type: int, channels_last: bool) -> c_void_p:
    """Build the descriptor of a 4D tensor, in NCHW or NHWC layout."""
    _, channels, height, width = shape
    inner = (1, width * channels, channels) if channels_last else (height * width, width, 1)
    return _build_descriptor(
        _TENSOR,
        alignment=(900, _INT, OPERAND_ALIGNMENT),
        data_type=(901, _DATA_TYPE, data_type),
        sizes=(902, _INT, shape),
        strides=(903, _INT, (math.prod(shape[1:]), *inner)),
        identifier=(906, _INT, identifier),
    )


def _graph(conv: Conv2d, data_type: int, accumulator: int, channels_last: bool, own: c_void_p) -> c_void_p:
    """Build the convolution's cuDNN operation graph, with symmetric padding, which all kernels support.

    `data_type` and `accumulator` are cuDNN's type codes, and `own` is the cuDNN handle.
    """
    convolution = _build_descriptor(
        _CONVOLUTION,
        accumulator=(100, _DATA_TYPE, accumulator),
        mode=(101, _MODE, _CROSS_CORRELATION),
        dilation=(102, _INT, (1, 1)),
        stride=(103, _INT, (conv.stride,) * 2),
        padding_after=(104, _INT, (conv.padding,) * 2),
        padding_before=(105, _INT, (conv.padding,) * 2),
        dimensions=(106, _INT, 2),
    )
    shapes = zip((_X, _W, _Y), (*conv.operand_shapes, conv.uncropped_shape), strict=True)
    x, w, y = (_tensor(identifier, shape, data_type, channels_last) for identifier, shape in shapes)
    scalar = _DOUBLE if accumulator else _FLOAT
    forward = _build_descriptor(
        _FORWARD,
        alpha=(700, scalar, 1),
        beta=(701, scalar, 0),
        convolution=(702, _DESCRIPTOR, convolution),
        w=(703, _DESCRIPTOR, w),
        x=(704, _DESCRIPTOR, x),
        y=(705, _DESCRIPTOR, y),
    )
    return _build_descriptor(_GRAPH, handle=(800, _HANDLE, own), operations=(801, _DESCRIPTOR, forward))


def _configs(graph: c_void_p, banned_notes: set[int]) -> Iterator[c_void_p]:
    """Yield cuDNN's engine configurations for an operation graph, best first.

    Skip any whose numerical notes (flags such as "uses tensor cores") include one of `banned_notes`.
    """
    for mode in (_INSTANT, _FALLBACK):
        ranking = _build_descriptor(
            _HEURISTICS, mode=(200, _HEURISTIC_MODE, mode), graph=(201, _DESCRIPTOR, graph)
        )
        for config in _get_attribute(
            ranking, 202, _DESCRIPTOR, [_new_descriptor(_CONFIG) for _ in range(_MOST_CONFIGS)]
        ):
            [engine] = _get_attribute(config, 300, _DESCRIPTOR, [_new_descriptor(_ENGINE)])
            if banned_notes.isdisjoint(_get_attribute(engine, 1303, _NOTE, [0] * 32)):
                yield config


class _Pack:
    """A cuDNN variant pack: the addresses of one call's arrays and workspace."""

    def __init__(self, workspace: int, y: int, x: int, w: int) -> None:
        """Build the descriptor that binds the workspace, output, input and weights to their addresses."""
        self._destroy = load_nvidia("cudnn").cudnnBackendDestroyDescriptor
        self.descriptor = _build_descriptor(
            _PACK,
            identifiers=(1000, _INT, (_X, _W, _Y)),
            addresses=(1001, _POINTER, (x, w, y)),
            workspace=(1003, _POINTER, workspace),
        )

    def __del__(self) -> None:
        """Destroy the cuDNN descriptor, if it was built."""
        if hasattr(self, "descriptor"):
            self._destroy(self.descriptor)


class Kernels:
    """cuDNN's kernels for one convolution, by rank.

    In FP32, tensor cores mean TF32, so `tensor_cores=False` rules them out.
    """

    def __init__(
        self,
        conv: Conv2d,
        data_type: int,
        accumulator: int,
        ordinal: int,
        *,
        channels_last: bool,
        tensor_cores: bool,
    ) -> None:
        """Build the convolution's graph, and ask cuDNN for kernels that do not narrow its inputs."""
        self._conv, self._channels_last, self._handle = conv, channels_last, handle(ordinal)
        banned = {_NARROWS_INPUTS} if tensor_cores else {_NARROWS_INPUTS, _TENSOR_CORES}
        self._unread = _configs(_graph(conv, data_type, accumulator, channels_last, self._handle), banned)
        self._configs: list[c_void_p] = []
        self._routines: dict[int, Routine] = {}

    def first(self, most: int) -> dict[int, Routine]:
        """Return callables for up to `most` of the best-ranked kernels that work, keyed by rank."""
        end, rank = time.monotonic() + _PLANNING_SECONDS, 0
        while (
            len(self._routines) < most
            and self._has_rank(rank)
            and not (self._routines and time.monotonic() > end)
        ):
            with suppress(LibraryError):
                self.routine(rank)
            rank += 1
        if not self._routines:
            raise LibraryError("cuDNN has no kernel for this convolution")
        return self._routines

    def routine(self, rank: int) -> Routine:
        """Return a callable that launches the kernel at this place in cuDNN's ranking. It is cached."""
        if not self._has_rank(rank):
            raise LibraryError("cuDNN no longer offers the kernel that was chosen; ask again with refresh")
        if rank not in self._routines:
            self._routines[rank] = self._plan_routine(self._configs[rank])
        return self._routines[rank]

    def _has_rank(self, rank: int) -> bool:
        """Return whether cuDNN's ranking has a kernel at index `rank`, fetching more of it if need be."""
        self._configs += islice(self._unread, max(rank + 1 - len(self._configs), 0))
        return rank < len(self._configs)

    def _plan_routine(self, config: c_void_p) -> Routine:
        """Build an execution plan for an engine configuration, and return the routine that runs it."""
        own, conv = self._handle, self._conv
        plan = _build_descriptor(_PLAN, handle=(400, _HANDLE, own), config=(401, _DESCRIPTOR, config))
        [workspace_bytes] = _get_attribute(plan, 402, _INT, [0])
        pack = lru_cache(_KEPT_PACKS)(_Pack)  # A caller's pool of memory hands out the same few addresses.

        def convolve(stream: int, *addresses: int) -> None:
            call("cudnnSetStream", own, c_void_p(stream))
            call("cudnnBackendExecute", own, plan, pack(*addresses).descriptor)

        return Routine(
            convolve,
            workspace_bytes=workspace_bytes,
            channels_last=self._channels_last,
            output_shape=conv.uncropped_shape if conv.needs_cropping else None,
        )
