"""Whether our kernels can run on a device. The ops and the compiler backends both ask here."""

import warnings
from functools import cache

import torch
from torch.torch_version import TorchVersion

_OLDEST_TRITON = "3.6"
_FAMILIES = range(8, 13)  # the major compute capabilities for which there are launch plans: Ampere to Blackwell
_LEAST_SHARED_BYTES = 99 * 1024  # the smallest plans are made for this much


def why_no_kernels(device: torch.device) -> str | None:
    """None if the kernels run on this device."""
    if device.type != "cuda":
        return f"they need an NVIDIA GPU, and this is {device}"
    return why_not_on_gpu(device.index or 0)


@cache
def why_not_on_gpu(index: int) -> str | None:
    """As `why_no_kernels`, by the GPU's number. That is -1 for the CPU tensors of Triton's interpreter."""
    if torch.version.hip:
        return "they are written for NVIDIA GPUs, and this is a ROCm build of PyTorch"
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    if TorchVersion(triton.__version__) < _OLDEST_TRITON:
        return f"they need Triton {_OLDEST_TRITON} or newer, and this is {triton.__version__}"
    return None if index < 0 else _why_not_on_chip(index) or _why_no_driver()


def _why_not_on_chip(index: int) -> str | None:
    if not torch.cuda.is_available():  # fake tensors need no GPU
        return "this machine has no GPU"
    card = torch.cuda.get_device_properties(index)
    shared_bytes = card.shared_memory_per_block_optin  # type: ignore[attr-defined, unused-ignore]
    if card.major in _FAMILIES and shared_bytes >= _LEAST_SHARED_BYTES:
        return None
    return (
        f"no launch plan fits the {card.name} (sm_{card.major}{card.minor}, {shared_bytes // 1024} KiB of shared "
        "memory); there are plans for Ampere to Blackwell"
    )


def _why_no_driver() -> str | None:
    """Triton builds its driver on first use, which fails on a machine without a C compiler or Python's headers."""
    import triton

    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        return f"Triton cannot start ({error})"
    return None


@cache
def warn_of_fallback(reason: str) -> None:
    """Once for each reason."""
    warnings.warn(f"torch_fused_losses takes its slower PyTorch path, and not its kernels: {reason}", stacklevel=2)
