"""A tensor that lives off the CPU and enforces the rules that MPS punishes silently."""

import threading

import torch

aten = torch.ops.aten


class DeviceTensor(torch.Tensor):
    """Holds its values in `held`, and allows only blocking, same-dtype copies on its creator's thread."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held, owner=None):
        if held.dtype == torch.float64:
            raise TypeError("MPS has no float64.")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, strides=held.stride(), dtype=held.dtype, device="meta"
        )
        tensor.held, tensor.owner = held, owner or threading.get_ident()
        return tensor

    def __repr__(self):
        return f"DeviceTensor({self.held})"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        for tensor in args:
            if isinstance(tensor, cls) and tensor.owner != threading.get_ident():
                raise RuntimeError(f"{func} touched a device tensor on another thread.")
        if func is aten.detach.default:
            return cls(args[0].held, args[0].owner)
        if func is not aten.copy_.default:
            raise RuntimeError(f"Staging has no need to run {func} on the device.")
        target, source, *non_blocking = args
        if any(non_blocking) or (kwargs or {}).get("non_blocking"):
            raise RuntimeError("A non-blocking copy can corrupt data.")
        if target.dtype != source.dtype:
            raise RuntimeError("A copy that also casts can write nothing.")
        getattr(target, "held", target).copy_(getattr(source, "held", source))
        return target
