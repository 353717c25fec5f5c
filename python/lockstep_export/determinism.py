"""PyTorch's switch for deterministic algorithms, under which it also chooses other operators."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def deterministic(enabled: bool, warn_only: bool = False) -> Iterator[None]:
    before = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])


@contextmanager
def choices_of_the_trace() -> Iterator[None]:
    """On a GPU, plain PyTorch takes the operators that the trace does, so that both draw the same masks.

    It may still use one that is not deterministic, since the compiler replaces many of those.
    """
    had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        with deterministic(True, warn_only=True), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*deterministic")
            yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(had_cudnn)
