"""Which floating-point type a backbone computes in."""

import torch


def compute_dtype(precision: str | int, device: torch.device) -> torch.dtype:
    """The named type or, for `auto`, a 16-bit one where the hardware has instructions for it."""
    if precision != "auto":
        name = str(precision)
        return torch.bfloat16 if "bf16" in name else torch.float16 if "16" in name else torch.float32
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    # Any recent CPU can emulate bf16, but more slowly than it computes in float32.
    native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32
