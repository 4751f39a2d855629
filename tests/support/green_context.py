"""A green context made through the driver, since torch's own class differs between versions."""

import ctypes
import struct
from contextlib import contextmanager

import torch

_RESOURCE_BYTES, _SM_COUNT_OFFSET = 144, 96  # of CUdevResource
_SM_RESOURCE = _WITH_DEFAULT_STREAM = _NON_BLOCKING = 1


def _call(name, *arguments):
    status = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    assert status == 0, f"{name} gave {status}"


def _made_by(name, *arguments):
    handle = ctypes.c_void_p()
    _call(name, ctypes.byref(handle), *arguments)
    return handle


class GreenContext:
    """Some of device 0's SMs. It is never destroyed, as torch may still refer to its streams."""

    def __init__(self, least_sms):
        torch.zeros(1, device="cuda:0")  # starts the primary context
        whole, part = (ctypes.create_string_buffer(_RESOURCE_BYTES) for _ in range(2))
        _call("cuDeviceGetDevResource", 0, whole, _SM_RESOURCE)
        parts = ctypes.byref(ctypes.c_uint(1))
        _call("cuDevSmResourceSplitByCount", part, parts, whole, None, 0, least_sms)
        (self.sm_count,) = struct.unpack_from("I", part, _SM_COUNT_OFFSET)
        descriptor = _made_by("cuDevResourceGenerateDesc", part, 1)
        self._handle = _made_by("cuGreenCtxCreate", descriptor, 0, _WITH_DEFAULT_STREAM)

    @contextmanager
    def as_current_context(self):
        """As torch's `GreenContext.set_context`: the default stream becomes this context's."""
        torch.cuda.synchronize()
        _call("cuCtxPushCurrent_v2", _made_by("cuCtxFromGreenCtx", self._handle))
        try:
            yield
        finally:
            torch.cuda.synchronize()
            _made_by("cuCtxPopCurrent_v2")

    @contextmanager
    def as_current_stream(self):
        """As torch's `GreenContext.Stream`: the primary context stays current."""
        handle = _made_by("cuGreenCtxStreamCreate", self._handle, _NON_BLOCKING, 0)
        stream = torch.cuda.ExternalStream(handle.value, 0)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            yield
        stream.synchronize()
