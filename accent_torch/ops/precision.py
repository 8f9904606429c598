"""Which floating-point type a network runs in, and keeping everything else exact."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import cuda

from accent_torch.errors import InputError

_TYPES = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}


def named_dtype(precision: str | int | None) -> torch.dtype | None:
    """From one of Lightning's names, such as bf16-mixed."""
    if precision is not None and (dtype := _TYPES.get(str(precision).removesuffix("-mixed").removesuffix("-true"))):
        return dtype
    if precision is not None:
        raise InputError(f'The networks do not run in the precision "{precision}". Give 32, bf16-mixed or 16-mixed.')
    return None


def native_dtype(device: torch.device, preferred: Sequence[torch.dtype]) -> torch.dtype:
    """The first of these that the hardware computes in without emulating it, or else float32."""
    if device.type == "cuda":
        before_ampere = cuda.is_available() and cuda.get_device_capability(device) < (8, 0)
        native = {torch.float16: True, torch.bfloat16: not before_ampere}
    else:
        has = torch.cpu.get_capabilities()
        native = {torch.bfloat16: bool(has.get("avx512_bf16") or has.get("amx_bf16"))}
    return next((dtype for dtype in preferred if native.get(dtype)), torch.float32)


@contextmanager
def full_precision() -> Iterator[None]:
    """Compute float32 as float32, whichever switches the caller has set, and put them back. Also a decorator."""
    backends: Any = torch.backends
    switches = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv
    with ExitStack() as stack:
        for switch in switches:
            if switch.fp32_precision not in ("ieee", "none"):
                stack.callback(_restore, switch, switch.fp32_precision)
        with suppress(RuntimeError):  # the older switch cannot be read once a newer one has been set
            if (older := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(_restore, backends.mkldnn.matmul, backends.mkldnn.matmul.fp32_precision)
                stack.callback(torch.set_float32_matmul_precision, older)
                torch.set_float32_matmul_precision("highest")
        for switch in switches:
            if switch.fp32_precision != "none":
                switch.fp32_precision = "ieee"
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield


def _restore(switch: Any, value: str) -> None:
    """A switch that followed a more general one goes on following it."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != value:
        switch.fp32_precision = value
