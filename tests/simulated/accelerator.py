"""A simulated accelerator: a real torch device type that computes on the CPU and keeps to CUDA's and NCCL's rules.

- Its memory is out of the host's reach. `numpy()` raises, and following `data_ptr()` crashes.
- An operation on tensors of two devices raises.
- A `non_blocking` copy reaches the host only at a synchronization. One from the host reads its source only then, or
  when a kernel needs the result. Fresh device and pinned memory is full of NaNs.
- Pinned blocks are rounded up to a power of two, and the source of a queued copy stays in use until a synchronization.
- Its process group takes only contiguous device tensors of NCCL's dtypes, from the main thread, and ignores tags.
  nccl.py has the rules for how the ranks' calls must fit together.
- Each device has its own generator and queue of copies, and each thread's current device is 0 until it is set.
  `contexts()` lists the devices that a process has used.
- Freed device memory stays reserved until `empty_cache()`.
- A forked process can use neither the device nor pinned memory.

`torch.Stream` and `torch.Event` order its work. Kernels run eagerly, and copies take effect as late as possible:

- A stream that uses an allocation without waiting for the stream that wrote it raises a "Data race" error. So does a
  write that does not wait for another stream's kernel that reads it. A side stream must wait explicitly: unlike on
  CUDA, an earlier synchronization of the host does not count.
- A copy to the host reads its source at the last moment, so it delivers the values of a write that did not wait for it.
  It delivers NaNs if the source was freed without such a wait or `record_stream`.
- Its destination is filled only when the host synchronizes with its stream, a later event of that stream, or the whole
  device. Until then `query()` is false. `.item()`, a blocking copy and a barrier wait for the current stream only.
- Inside `block_background_waits()`, other threads' waits for a side stream or its events do not return. A test uses it
  to let the main thread run ahead of a copy that a background thread would otherwise complete at once.

The device module's `Stream()` returns the current stream, so FSDP2 runs on one stream. The device has no speed of its
own, so it says nothing about time.
"""

import contextlib
import functools
import hashlib
import importlib.machinery
import importlib.util
import os
import subprocess
import sys
import sysconfig
import types
import weakref
from pathlib import Path

import torch
import torch.distributed as dist

from . import nccl

# accelerate and transformers drive only the device types that they know, so it borrows one that torch does not have.
TYPE, BACKEND = "musa", "mccl"

_DEVICES = 8
_PYTHON_KERNELS = torch.library.Library("aten", "IMPL")
_HERE, _MODULE = Path(__file__).parent, "simulated_accelerator"


@functools.cache
def library():
    """Compiled once for each Python and torch release and each state of the sources."""
    sources, home = sorted(_HERE.glob("*.cpp")), Path(torch.__file__).parent
    text = b"".join(path.read_bytes() for path in (*sources, _HERE / "accelerator.h"))
    build_key = f"{sys.implementation.cache_tag}-{torch.__version__}-{hashlib.sha256(text).hexdigest()[:12]}"
    built = _HERE.parents[1] / "build" / f"{_MODULE}-{build_key}.so"
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        partial = built.with_suffix(f".{os.getpid()}")
        command = ["c++", "-std=c++20", "-shared", "-fPIC", "-w", *sources, "-o", partial, f"-L{home / 'lib'}"]
        command += [f"-I{home / 'include'}", f"-I{sysconfig.get_path('include')}", "-lc10", "-ltorch_cpu"]
        subprocess.run([*command, "-ltorch_python"], check=True, timeout=900)
        partial.rename(built)
    return built


def plug_in():
    """Give this process the accelerator, for good."""
    torch.utils.rename_privateuse1_backend(TYPE)
    spec = importlib.util.spec_from_file_location(_MODULE, library())
    native = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(native)
    module = _device_module(native)
    torch._register_device_module(TYPE, module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.autograd.set_multithreading_enabled(False)  # the backward pass's collectives stay on the main thread

    alive = weakref.WeakValueDictionary()  # a reference would keep the store of a destroyed group listening

    def group(options, _):
        store, rank, size, timeout = options.store, options.group_rank, options.group_size, options.timeout
        if not dist.is_initialized():
            alive["rounds"] = rounds = nccl.Rounds(dist.PrefixStore("rounds", store), rank, size, timeout)
        else:
            rounds = alive["rounds"]
        gloo, members = dist.ProcessGroupGloo(store, rank, size, timeout), options.global_ranks_in_group or range(size)
        communicator = nccl.Communicator(
            rounds, gloo, options.group_id, members, lambda: module.capacity - native.reserved_bytes()
        )
        return native.group(gloo, communicator.announce, communicator.post)

    dist.Backend.register_backend(BACKEND, group, extended_api=True, devices=[TYPE])
    _register_python_kernels()
    _add_gloo_where_accelerate_would()
    _announce()


@contextlib.contextmanager
def block_background_waits():
    """Block other threads in `synchronize()` of a side stream or its events until exit, as a slow copy would."""
    torch.ops.simulated.set_background_waits_blocked(True)
    try:
        yield
    finally:
        torch.ops.simulated.set_background_waits_blocked(False)


def _device_module(native):
    owner = os.getpid()

    def generator(device=TYPE):
        index = device if isinstance(device, int) else torch.device(device).index
        return native.default_generator(-1 if index is None else index)

    def seed(value, devices=(TYPE,)):
        for device in devices if os.getpid() == owner else ():  # CUDA puts it off in a forked process
            generator(device).manual_seed(value)

    def set_states(states):
        for index, state in enumerate(states):
            generator(index).set_state(state)

    module = types.ModuleType(f"torch.{TYPE}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        # Without it, torch 2.11 never marks the device as initialized, so `torch.accelerator.synchronize` is a no-op.
        _lazy_init=lambda: None,
        is_bf16_supported=lambda: True,
        _is_in_bad_fork=lambda: os.getpid() != owner,
        device_count=lambda: _DEVICES,
        current_device=torch.accelerator.current_device_index,
        set_device=torch.accelerator.set_device_index,
        synchronize=torch.accelerator.synchronize,
        current_stream=torch.accelerator.current_stream,
        Stream=lambda *args, **kwargs: torch.accelerator.current_stream(),
        stream=lambda stream: contextlib.nullcontext(),
        device=lambda device: contextlib.nullcontext(),
        Event=torch.Event,
        empty_cache=native.empty_cache,
        capacity=80 * 2**30,
        memory_reserved=lambda device=None: native.reserved_bytes(),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        get_device_properties=lambda device: types.SimpleNamespace(major=0, minor=0),
        amp=types.SimpleNamespace(GradScaler=functools.partial(torch.amp.GradScaler, TYPE)),
        manual_seed=seed,
        manual_seed_all=functools.partial(seed, devices=range(_DEVICES)),
        get_rng_state=lambda device=TYPE: generator(device).get_state(),
        set_rng_state=lambda state, device=TYPE: generator(device).set_state(state),
        get_rng_state_all=lambda: [generator(index).get_state() for index in range(_DEVICES)],
        set_rng_state_all=set_states,
        random=module,
        pinned_bytes=native.pinned_bytes,
        pageable_bytes=native.pageable_bytes,
        synchronizations=native.synchronizations,
        contexts=lambda: [index for index in range(_DEVICES) if native.contexts() >> index & 1],
    )
    return module


def _register_python_kernels():
    """Add the operators for which the CPU has no kernel of the same name, or none that takes the same dtypes."""

    def run_on_host(operator):
        def kernel(first, *rest):
            results = operator(first.cpu(), *(value.cpu() if torch.is_tensor(value) else value for value in rest))
            return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(first.device), results)

        return kernel

    def convolution_backward(gradient, inputs, weight, *options):
        return torch.ops.aten.convolution_backward(gradient, inputs, weight, [gradient.shape[1]], *options)

    def histc(values, *options):
        return torch.histc(values.float(), *options).to(values.dtype)

    kernels = {"convolution_overrideable": torch.convolution, "convolution_backward_overrideable": convolution_backward}
    for name, operator in (kernels | {"histc": histc}).items():
        _PYTHON_KERNELS.impl(name, run_on_host(operator), "PrivateUse1")


def _add_gloo_where_accelerate_would():
    """Under NCCL and CPU offload, accelerate adds a backend for the CPU, which gradient clipping needs."""
    if os.environ.get("FSDP_OFFLOAD_PARAMS") == "true":
        start = dist.init_process_group
        dist.init_process_group = lambda backend, **options: start(f"{TYPE}:{BACKEND},cpu:gloo", **options)


def _announce():
    """The libraries look for the vendor's package, and have remembered that it is not there."""
    vendor = sys.modules[f"torch_{TYPE}"] = types.ModuleType(f"torch_{TYPE}")
    vendor.__spec__, vendor.__version__ = importlib.machinery.ModuleSpec(vendor.__name__, None), "99"
    for name in ("accelerate.utils.imports", "transformers.utils.import_utils"):
        for function in vars(importlib.import_module(name)).values():
            if hasattr(function, "cache_clear") and any(word in function.__name__ for word in (TYPE, "bf16")):
                function.cache_clear()
    torch.get_device_module.cache_clear()
