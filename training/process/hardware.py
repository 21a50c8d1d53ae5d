"""The device, and the precision that suits it."""

import os
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from cpc_speech.model.errors import InputError
from cpc_speech.model.layers.context import has_native_bf16

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str

    def autocast(self) -> torch.autocast:
        mixed = self.precision != "fp32"
        # Cached casts would be frozen into a CUDA graph.
        dtype = DTYPES[self.precision] if mixed else None
        return torch.autocast(self.device.type, dtype, enabled=mixed, cache_enabled=False)

    def seed(self, *numbers: int) -> None:
        """Make the random draws that follow a function of `numbers` alone."""
        seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def describe(self, replicas: int = 1) -> str:
        if self.device.type == "cuda":
            return f"{self.device} ({torch.cuda.get_device_name(self.device)}), {self.precision}"
        if replicas > 1:
            return f"{self.device} ({replicas} replicas), {self.precision}"
        threads = f" ({torch.get_num_threads()} threads)" if self.device.type == "cpu" else ""
        return f"{self.device}{threads}, {self.precision}"


def has_unusable_gpu() -> bool:
    """Asked when PyTorch finds none. One that was hidden on purpose does not count."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0") in ("", "-1", "NoDevFiles")
    if is_hidden or not shutil.which("nvidia-smi"):
        return False
    with suppress(OSError, subprocess.TimeoutExpired):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=20).stdout
        return listing.startswith(b"GPU ")
    return False


def _check_kernels(device: torch.device) -> None:
    """A card that is too old or too new for the wheel counts as available, and fails at its first kernel."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        raise InputError(
            f"PyTorch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}. "
            "Install builds of torch and torchaudio for a CUDA version that supports it, or set device=cpu"
        ) from None


def choose_hardware(
    device: str, precision: str = "fp32", local_rank: int = 0, graphs: bool = False
) -> Hardware:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if device == "auto":
        if not available["cuda"] and has_unusable_gpu():
            raise InputError(
                f"this machine has an NVIDIA GPU that PyTorch {torch.__version__} cannot use. Install "
                f"builds of torch and torchaudio that suit its driver, or set device=cpu"
            )
        device = "cuda" if available["cuda"] else "cpu"
    if not available[device]:
        raise InputError(f"device={device} is not available to PyTorch on this machine")
    if device != "cuda":
        fastest = "bf16" if device == "cpu" and has_native_bf16() else "fp32"
        return Hardware(torch.device(device), fastest if precision == "auto" else precision)

    if local_rank >= torch.cuda.device_count():
        raise InputError(f"there are more processes on this node than GPUs ({torch.cuda.device_count()})")
    torch.cuda.set_device(local_rank)
    _check_kernels(torch.device("cuda", local_rank))
    if graphs:
        torch.cuda.set_stream(torch.cuda.Stream())  # CUDA graphs cannot be captured on the default one
    fastest = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return Hardware(torch.device("cuda", local_rank), fastest if precision == "auto" else precision)
