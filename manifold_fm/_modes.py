"""torch's ambient modes and devices, which must not change a result."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch.autograd.forward_ad import unpack_dual

T = TypeVar("T")
CPU = torch.device("cpu")
WITHOUT_FLOAT64: tuple[str, ...] = ("mps",)


def with_float64(device: torch.device) -> torch.device:
    """Where to do the geometry of tensors on `device`."""
    return CPU if device.type in WITHOUT_FLOAT64 else device


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether this device multiplies bfloat16 matrices in hardware."""
    if device.type == "cuda":
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class _ProcessWide:
    """A global setting that holds for as long as any thread needs it."""

    def __init__(self, setting: Callable[[], AbstractContextManager[Any]]):
        self.setting, self.users, self.lock, self.stack = setting, 0, threading.Lock(), ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if not self.users:
                self.stack.enter_context(self.setting())
            self.users += 1

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                self.stack.close()


@contextmanager
def _without_tf32() -> Iterator[None]:
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    kernels = backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv
    with ExitStack() as restore:
        for kernel in kernels:
            restore.callback(_put_back, kernel, kernel.fp32_precision)
        # torch has two interfaces to this, and refuses to read the older once they disagree.
        with suppress(RuntimeError):
            before = torch.get_float32_matmul_precision()
            restore.callback(torch.set_float32_matmul_precision, before)
        with suppress(RuntimeError):
            restore.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        torch.set_float32_matmul_precision("highest")
        cudnn.allow_tf32 = False
        for kernel in kernels:
            kernel.fp32_precision = "ieee"
        yield


def _put_back(kernel: Any, precision: str) -> None:
    kernel.fp32_precision = "none"  # A kernel that inherited its precision must go on doing so.
    if kernel.fp32_precision != precision:
        kernel.fp32_precision = precision


_full_precision = _ProcessWide(_without_tf32)
_eager = _ProcessWide(lambda: torch.compiler.set_stance("force_eager"))


@contextmanager
def exact_arithmetic(device: torch.device, differentiable: bool) -> Iterator[None]:
    """Full precision and a usable autograd, whatever mode the caller is in."""
    with (
        _full_precision,
        torch.inference_mode(False),
        torch.set_grad_enabled(differentiable),
        torch.autocast(device.type, enabled=False),
    ):
        yield


@contextmanager
def evaluating(model: torch.nn.Module, training: bool = False) -> Iterator[None]:
    """Switch dropout and batch statistics off, or on, and then back as they were."""
    modes = {module: module.training for module in model.modules()}
    model.train(training)
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def uncompiled(function: Callable[[], T]) -> T:
    """function(), with any compiled part run as written: its backward pass runs only once."""

    def call() -> T:
        with _eager:
            return function()

    return torch.compiler.disable(call)() if compiler_is_imported() else function()


def compiler_is_imported() -> bool:
    """Whether torch's compiler, which takes a second to import, may be in use."""
    return "torch._dynamo" in sys.modules


def wants_gradient(differentiable: bool | None, *inputs: object) -> bool:
    """An explicit choice, or else whether autograd is recording one of the inputs."""
    if differentiable is not None:
        return differentiable
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)


def is_plain(x: torch.Tensor) -> bool:
    """Whether x is an ordinary tensor, in which nothing is being differentiated or traced."""
    if torch.compiler.is_compiling() or type(x) not in (torch.Tensor, torch.nn.Parameter):
        return False
    bare = torch.func.debug_unwrap(x) is x and unpack_dual(x).tangent is None
    return bare and (not x.requires_grad or isinstance(x, torch.nn.Parameter))
