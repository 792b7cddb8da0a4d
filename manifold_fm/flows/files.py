"""Safetensors files that are written whole or not at all, and checked when read."""

import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

FORMAT_VERSION = 1


def write(
    path: str | os.PathLike[str], kind: str, description: Any, tensors: dict[str, Tensor]
) -> None:
    """Write tensors and a JSON description under a temporary name, and then rename."""
    tensors = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    text = json.dumps(description)
    metadata = {
        "format": kind,
        "format_version": str(FORMAT_VERSION),
        "description": text,
        "sha256": digest(text, tensors),
    }
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(save(tensors, metadata))
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror}; nothing was changed", str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike[str], kind: str) -> tuple[Any, dict[str, Tensor]]:
    """The description and tensors that `write` stored. Anything else raises `ValueError`."""
    try:
        with safe_open(os.fspath(path), framework="pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != kind:
                raise ValueError(f"{path} is a safetensors file, but not a {kind}.")
            if metadata.get("format_version") != str(FORMAT_VERSION):
                raise ValueError(
                    f"{path} has format version {metadata.get('format_version')!r}, and this "
                    f"release reads version {FORMAT_VERSION}. Upgrade to a newer manifold_fm."
                )
            # Copies, because the tensors would otherwise follow later changes to the mapped file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(
            f"{path} is cut short, damaged or not a safetensors file ({error}). Copy it again."
        ) from None
    text = metadata.get("description", "")
    if metadata.get("sha256") != digest(text, tensors):
        raise ValueError(f"{path} was altered or damaged: its checksum is wrong. Copy it again.")
    try:
        return json.loads(text), tensors
    except (ValueError, RecursionError):
        raise ValueError(f"{path} does not hold a valid description of a {kind}.") from None


def digest(text: str, tensors: dict[str, Tensor]) -> str:
    """The SHA-256 of a text and of the names, types, shapes and bytes of tensors."""
    total = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        total.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        if tensor.numel():
            total.update(
                tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
            )
    return total.hexdigest()
