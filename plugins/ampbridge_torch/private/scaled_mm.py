"""The real product of two FP8 matrices."""

import functools

import torch

_ALIGNMENT = 16


def fits(w: torch.Tensor) -> bool:
    """Whether CUDA's kernel takes a second operand of this shape. The first may have any number of rows."""
    return not w.shape[0] % _ALIGNMENT and not w.shape[1] % _ALIGNMENT


def linear(
    x: torch.Tensor, w: torch.Tensor, of_x: torch.Tensor, of_w: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """`(x * of_x) @ (w * of_w).T` for contiguous matrices. Both factors are scalars, or both are columns."""
    return torch._scaled_mm(x, w.t(), of_x, of_w.view(1, -1) if of_w.ndim else of_w, out_dtype=dtype)


@functools.cache
def serves(device: torch.device, dtype: torch.dtype, *, by_rows: bool) -> bool:
    """Whether the kernel takes such scales and gives this type. That depends on the device, on torch and on CUDA."""
    scale = torch.ones((_ALIGNMENT, 1) if by_rows else (), dtype=torch.float32, device=device)
    matrix = torch.zeros(_ALIGNMENT, _ALIGNMENT, device=device).to(torch.float8_e4m3fn)
    try:
        linear(matrix, matrix, scale, scale, dtype)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError):
        return False
    return True
