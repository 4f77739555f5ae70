"""Importing this gives a CPU build of PyTorch `cuda` devices. for_torch.cpp does the work."""

import contextlib
import ctypes
import importlib.metadata
import importlib.util
import itertools
import types
from pathlib import Path

from . import machine
from .compiler import HERE, built

_machine, _root = machine.library(), Path(importlib.util.find_spec("torch").origin).parent
# PyTorch looks for CUDA's hooks once, so they have to be there before it is imported.
_library = ctypes.CDLL(
    built(
        (HERE / "for_torch.cpp").read_text(),
        ".so",
        ["-O1", "-shared", f"-I{_root}/include", "-xc++"],
        [f"-L{_root}/lib", f"-Wl,-rpath,{_root}/lib", "-ltorch_cpu", "-lc10"],
        importlib.metadata.version("torch"),
    )
)

import torch  # noqa: E402


def _index(device=None):
    index = torch.device("cuda" if device is None else device).index
    return _machine.current_device() if index is None else index


def _exchange(index, makes_context):
    if index < 0:
        return -1
    before = _machine.current_device()
    _machine.set_device(index, makes_context and index != before)
    return before


class _Event:
    """All work is done at once, so there is never any to wait for."""

    def __init__(self, *_, **__):
        pass

    record = wait = __init__
    synchronize = machine.wait


class _Stream:
    """A handle, which shows in `machine.launches`."""

    _handles = itertools.count(100)

    def __init__(self, device=None, priority=0, handle=None):
        self.device = torch.device("cuda", _index(device))
        self.cuda_stream = next(self._handles) if handle is None else handle

    def record_event(self, event=None):
        return event or _Event()

    wait_event = wait_stream = _Event.__init__
    synchronize = machine.wait

    def is_capturing(self):
        return False


_defaults = [_Stream(index, handle=0) for index in range(machine.DEVICES)]
_streams = list(_defaults)


@contextlib.contextmanager
def _in_stream(stream):
    index = stream.device.index
    before, _streams[index] = _streams[index], stream
    try:
        yield
    finally:
        _streams[index] = before


def _nothing(*_, **__):
    return None


_properties = types.SimpleNamespace(
    name=machine.NAME, major=9, minor=0, total_memory=machine.MEMORY, multi_processor_count=1
)
vars(torch.cuda).update(
    _initialized=True,
    _exchange_device=lambda index: _exchange(index, True),
    _maybe_exchange_device=lambda index: _exchange(index, False),
    is_available=lambda: True,
    is_bf16_supported=lambda *_, **__: True,
    is_current_stream_capturing=lambda: False,
    device_count=lambda: machine.DEVICES,
    current_device=lambda: _machine.current_device(),
    set_device=lambda device: _machine.set_device(_index(device), True),
    get_device_properties=lambda device=None: _properties,
    Event=_Event,
    Stream=_Stream,
    ExternalStream=lambda handle: _Stream(handle=handle),
    stream=_in_stream,
    current_stream=lambda device=None: _streams[_index(device)],
    default_stream=lambda device=None: _defaults[_index(device)],
    synchronize=machine.wait,
    # Random numbers come from the CPU's generator.
    default_generators=(torch.default_generator,) * machine.DEVICES,
    mem_get_info=lambda device=None: (machine.MEMORY, machine.MEMORY),
    memory_allocated=lambda device=None: 0,
    max_memory_allocated=lambda device=None: 0,
    **dict.fromkeys(["manual_seed_all", "empty_cache", "reset_peak_memory_stats"], _nothing),
)
for _module in torch.cuda, torch.cuda.random:
    _module.get_rng_state, _module.set_rng_state = lambda *_: torch.get_rng_state(), _nothing
torch.backends.cudnn.is_acceptable = lambda tensor: False
torch.distributed.Logger.set_runtime_stats_and_log = _nothing  # DDP's timer needs real events.


# Storages reach for CUDA's allocator by name.
def _storage_on(device, storage):
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole.to(device, copy=True).untyped_storage()


def _resize(storage, size, on_the_host=torch.UntypedStorage.resize_):
    if storage.device.type != "cuda":
        return on_the_host(storage, size)
    _library.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
    return storage


torch.UntypedStorage.resize_ = _resize
torch.UntypedStorage.clone = lambda storage: _storage_on(storage.device, storage)
torch.serialization.register_package(
    0, _nothing, lambda storage, at: _storage_on(at, storage) if at.startswith("cuda") else None
)


# bitsandbytes looks this up when it is imported, as peft does if it is installed.
torch._C._cuda_getCurrentRawStream = lambda index: _streams[index].cuda_stream


# Operations, and forms of them, that only CUDA has.
def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = from_input + from_hidden + (0 if input_bias is None else input_bias + hidden_bias)
    write, keep, value, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + write.sigmoid() * value.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, state, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    reset, keep, _ = (from_input + from_hidden).sigmoid().chunk(3, 1)
    value = (from_input.chunk(3, 1)[2] + reset * from_hidden.chunk(3, 1)[2]).tanh()
    return torch.lerp(value, state, keep), from_hidden


def _widening(operation):
    def softmax(values, axis, to_float):
        values = values.float() if to_float else values
        return operation(values, axis, False, out=values.new_empty(values.shape))

    return softmax


def _narrowing(operation):
    def backward(delta, result, axis, dtype):
        out = delta.new_empty(delta.shape)
        (keyword,) = (each.name for each in operation._schema.arguments if each.is_out)
        return operation(delta, result, axis, delta.dtype, **{keyword: out}).to(dtype)

    return backward


_aten = torch.library.Library("aten", "IMPL")
_aten.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradCUDA")
_aten.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradCUDA")
for _name in "_softmax", "_log_softmax":
    _aten.impl(_name, _widening(getattr(torch.ops.aten, _name).out), "CUDA")
    _name += "_backward_data"
    _aten.impl(_name, _narrowing(getattr(torch.ops.aten, _name).out), "CUDA")
