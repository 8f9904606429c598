"""What a timing depends on besides the code."""

import os
import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from accent_torch.extraction.resources import usable_cores

_LIBRARIES = ("accent-torch", "torch", "torchaudio", "kornia", "lightning", "transformers", "numpy", "av")


def describe_machine(device: torch.device, *more_libraries: str) -> dict[str, Any]:
    processor, versions = platform.processor() or platform.machine(), {"python": platform.python_version()}
    with suppress(OSError):
        processor = next(iter(re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())), processor)
    for name in (*_LIBRARIES, *more_libraries):
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": processor,
        "cores": usable_cores(),
        "threads": torch.get_num_threads(),
        "load_before": round(os.getloadavg()[0], 2) if hasattr(os, "getloadavg") else None,
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "versions": versions,
    }


def summarise_machine(machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {number}" for name, number in machine["versions"].items())
    return f"{machine['processor']}, {machine['cores']} cores, {machine['gpu'] or 'no GPU in use'}\n{versions}"
