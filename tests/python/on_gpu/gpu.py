"""The GPU of these tests: a real one if PyTorch has any, and otherwise the simulated one of tests/engine."""

import ctypes
import types

import torch

from tests.jobs import BUILD

SIMULATED = None
if not torch.cuda.is_available():
    SIMULATED = ctypes.CDLL(str(BUILD / "tests/engine/libsimulated_gpu.so"))
    SIMULATED.casts_on_simulated_gpu.argtypes = [ctypes.c_void_p]
    SIMULATED.bytes_moved_on_simulated_gpu.restype = ctypes.c_int64
    SIMULATED.install_simulated_gpu(False)
    torch._register_device_module(
        "simulated",
        types.SimpleNamespace(
            is_available=lambda: True,
            current_device=lambda: 0,
            device_count=lambda: 1,
            get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
            _is_in_bad_fork=lambda: False,
            manual_seed_all=lambda _: None,
        ),
    )

# A script would write "cuda" for this.
GPU = "simulated" if SIMULATED else "cuda"
