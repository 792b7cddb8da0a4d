"""A second device, simulated on the CPU. It refuses what a GPU would: mixed devices and NumPy.

Importing this registers the device for the whole process, so only scripts do.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("second")
DEVICE, aten = torch.device("second", 0), torch.ops.aten
torch.second.get_amp_supported_dtype = lambda: [torch.bfloat16]
MAY_MIX = {aten.copy_, aten._to_copy, aten._has_compatible_shallow_copy_type}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Placed(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
        )
        self.inner = values
        return self

    def tolist(self):
        return self.inner.tolist()

    def numpy(self, force=False):
        assert force, "NumPy cannot read this device"
        return self.inner.numpy(force=True)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return Kernels().__torch_dispatch__(function, types, args, kwargs)


class Kernels(TorchDispatchMode):
    has_float64 = True

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        placed, target = any(isinstance(t, Placed) for t in tensors), kwargs.get("device")
        if not placed and (target is None or target.type != DEVICE.type):
            return function(*args, **kwargs)
        if function.overloadpacket in INDEXING:  # Indices may stay on the CPU.
            tensors = [t for t in args if isinstance(t, torch.Tensor)]
        if placed and function.overloadpacket not in MAY_MIX:
            assert all(isinstance(t, Placed) or t.ndim == 0 for t in tensors), f"mixed: {function}"
        bare, options = tree_map(lambda t: t.inner if isinstance(t, Placed) else t, (args, kwargs))
        result = function(*bare, **options | ({"device": torch.device("cpu")} if target else {}))
        if target is not None and target.type == "cpu":
            return result
        if function is aten.copy_.default and not isinstance(args[0], Placed):
            return result

        def place(t):
            if not isinstance(t, torch.Tensor):
                return t
            assert Kernels.has_float64 or t.dtype != torch.float64, f"float64: {function}"
            return Placed(t)

        return return_and_correct_aliasing(function, args, kwargs, tree_map(place, result))


class Constructors(TorchFunctionMode):
    """These copy Python's numbers to a device without passing through any dispatch mode."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.new_tensor and isinstance(args[0], Placed):
            return args[0].inner.new_tensor(*args[1:], **kwargs).to(DEVICE)
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": None}).to(DEVICE)
        if function is torch.lstm and isinstance(args[0], Placed):
            return lstm(*args[:3])
        return function(*args, **kwargs)


def lstm(x, state, weights):
    """One layer, from plain operations. The fused kernel exists only on real devices."""
    (h, c), outputs = (part[0] for part in state), []
    for step in x.unbind(1):
        i, f, g, o = (step @ weights[0].T + h @ weights[1].T + weights[2] + weights[3]).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        outputs.append(h := o.sigmoid() * c.tanh())
    return torch.stack(outputs, 1), h[None], c[None]


cpu_generator = torch.Generator
torch.Generator = type("Generator", (), {"__new__": lambda cls, device="cpu": cpu_generator()})
