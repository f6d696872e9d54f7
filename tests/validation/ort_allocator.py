"""Reads the statistics of ONNX Runtime's CPU arena. Only the C API has them, so it is called through ctypes."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

API_VERSION = 23  # the first with AllocatorGetStats
# Positions in struct OrtApi of onnxruntime_c_api.h, which only ever grows at its end.
POSITIONS = {
    "GetErrorMessage": 2,
    "CreateEnv": 3,
    "CreateSession": 7,
    "Run": 9,
    "CreateSessionOptions": 10,
    "SetIntraOpNumThreads": 24,
    "CreateTensorWithDataAsOrtValue": 49,
    "CreateCpuMemoryInfo": 69,
    "ReleaseSession": 95,
    "ReleaseValue": 96,
    "CreateAllocator": 131,
    "ReleaseAllocator": 132,
    "GetKeyValuePairs": 298,
    "ReleaseKeyValuePairs": 300,
    "AllocatorGetStats": 319,
}
LOG_ERRORS_ONLY = 3
ARENA_ALLOCATOR = 1
DEFAULT_MEMORY = 0

Stats = dict[str, int]


class Runtime:
    """The shared library that ships inside the onnxruntime package."""

    def __init__(self) -> None:
        library = ctypes.CDLL(str(next((Path(onnxruntime.__file__).parent / "capi").glob("libonnxruntime.*"))))
        library.OrtGetApiBase.restype = POINTER(ctypes.CFUNCTYPE(POINTER(c_void_p), ctypes.c_uint32))
        self._table = library.OrtGetApiBase()[0](API_VERSION)
        if not self._table:
            raise RuntimeError(f"ONNX Runtime 1.{API_VERSION} or later is needed")
        self._environment = self._create("CreateEnv", LOG_ERRORS_ONLY, b"validation")
        self._memory = self._create("CreateCpuMemoryInfo", ARENA_ALLOCATOR, DEFAULT_MEMORY)

    def _function(self, name: str, returns: Any = None) -> Any:
        return ctypes.CFUNCTYPE(returns)(self._table[POSITIONS[name]])

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._function(name, c_void_p)(*arguments):
            raise RuntimeError(f"{name}: {self._function('GetErrorMessage', c_char_p)(c_void_p(status)).decode()}")

    def _create(self, name: str, *arguments: object) -> c_void_p:
        created = c_void_p()
        self._call(name, *arguments, byref(created))
        return created

    def _stats(self, allocator: c_void_p) -> Stats:
        pairs = self._create("AllocatorGetStats", allocator)
        keys, values, count = POINTER(c_char_p)(), POINTER(c_char_p)(), c_size_t()
        self._function("GetKeyValuePairs")(pairs, byref(keys), byref(values), byref(count))
        stats = {keys[i].decode(): int(values[i]) for i in range(count.value)}
        self._function("ReleaseKeyValuePairs")(pairs)
        return stats

    def _run(self, session: c_void_p, array: np.ndarray) -> None:
        data = (c_void_p(array.ctypes.data), c_size_t(array.nbytes))
        shape = ((c_int64 * array.ndim)(*array.shape), c_size_t(array.ndim))
        element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        fed, fetched = self._create("CreateTensorWithDataAsOrtValue", self._memory, *data, *shape, element), c_void_p()
        inputs = (byref(c_char_p(b"input")), byref(fed), c_size_t(1))
        self._call("Run", session, None, *inputs, byref(c_char_p(b"output")), c_size_t(1), byref(fetched))
        for value in (fed, fetched):
            self._function("ReleaseValue")(value)

    def arena_history(self, model: Path, array: np.ndarray) -> dict[str, Stats]:
        """The arena after loading a model with tensors named input and output, and after each of two runs."""
        settings = self._create("CreateSessionOptions")
        # Some kernels keep scratch space for each thread, which would tie the figures to this machine's cores.
        self._call("SetIntraOpNumThreads", settings, 1)
        session = self._create("CreateSession", self._environment, bytes(model), settings)
        allocator = self._create("CreateAllocator", session, self._memory)
        history = {"loaded": self._stats(allocator)}
        for moment in ("first_run", "second_run"):
            self._run(session, array)
            history[moment] = self._stats(allocator)
        self._function("ReleaseAllocator")(allocator)
        self._function("ReleaseSession")(session)
        return history
