"""A GPU for machines without one: tensors that hold CPU data, say `cuda:0`, and refuse what CUDA's refuse."""

import contextlib
import types

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

GPU = torch.device("cuda", 0)
ANSWERS = {"device": GPU, "is_cuda": True, "is_cpu": False, "get_device": 0}
WAITING = {"tolist", "item", "cpu", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique"}


class OnGpu(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


class Gpu(TorchFunctionMode):
    """Sees every call to PyTorch on its thread."""

    def __init__(self):
        super().__init__()
        self.reads = 0
        """Copies to the host."""
        self.uploads = 0
        self.capturing = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        name = function.__self__.__name__ if name == "__get__" else name
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_there = any(isinstance(tensor, OnGpu) for tensor in tensors)
        if is_there and name in ANSWERS:
            return ANSWERS[name]
        if is_there and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if is_there and name == "_has_compatible_shallow_copy_type":
            return False  # or a module that is moved would keep its parameters, and only swap their data
        if name == "pin_memory":
            return args[0].clone()
        if name == "mm" and is_there and (dtype := kwargs.pop("out_dtype", None)):
            args = [operand.to(dtype) for operand in args]

        target = torch.device("cpu") if name == "cpu" else kwargs.get("device")
        if name == "to" and len(args) > 1 and isinstance(args[1], torch.device | str | Tensor):
            is_tensor = isinstance(args[1], Tensor)
            target = (GPU if isinstance(args[1], OnGpu) else "cpu") if is_tensor else args[1]
            args = args if is_tensor else (args[0], _on_host(args[1]), *args[2:])
        elif name in ("copy_", "__setitem__") and isinstance(args[-1], OnGpu) and not isinstance(args[0], OnGpu):
            self._wait(name)
        elif is_there and name != "copy_":
            self._check_together(name, args, tensors)
        if kwargs.get("device") is not None:
            kwargs["device"] = _on_host(kwargs["device"])
        goes_there = is_there if target is None else torch.device(target).type == "cuda"
        crosses = target is not None and goes_there != isinstance(next(iter(tensors), None), OnGpu)
        if is_there and (name in WAITING or not goes_there):
            self._wait(name)
        writes_from_host = name == "copy_" and isinstance(args[0], OnGpu) and not isinstance(args[1], OnGpu)
        if writes_from_host or (goes_there and (name == "tensor" or (crosses and tensors))):
            if self.capturing:
                raise RuntimeError(f"{name} copies from the host during a capture")
            self.uploads += 1

        def placed(result):
            if not isinstance(result, Tensor) or (not crosses and any(result is tensor for tensor in tensors)):
                return result
            result = result.clone() if crosses and tensors else result
            return result.as_subclass(OnGpu) if goes_there else result

        result = function(*args, **kwargs)
        return tree_map(placed, result) if (is_there or goes_there) and name != "tolist" else result

    def _wait(self, name):
        if self.capturing:
            raise RuntimeError(f"{name} waits for the device during a capture")
        self.reads += 1

    def _check_together(self, name, args, tensors):
        """The host may supply scalars, indices into a tensor on the device, and the values for a slice of one."""
        if name in ("__getitem__", "__setitem__") and isinstance(args[0], OnGpu):
            gathers = any(isinstance(leaf, Tensor) for leaf in tree_leaves(args[1])) or isinstance(args[1], list)
            tensors = [value for value in args[2:] if gathers and isinstance(value, Tensor)]
        if any(not isinstance(tensor, OnGpu) and tensor.dim() for tensor in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device in {name}, but found cuda:0 and cpu")


def _on_host(device):
    return "cpu" if torch.device(device).type == "cuda" else device


class Recapture:
    """Stands in for a CUDA graph: the work runs again with the host out of reach, and fills the same outputs."""

    def __init__(self, mode):
        self.mode, self.captures, self.replays = mode, 0, 0

    def __call__(self, work):
        self.captures += 1
        outputs = []

        def replay():
            self.replays += 1
            self.mode.capturing = True
            try:
                results = work()
            finally:
                self.mode.capturing = False
            outputs[:] = [old.copy_(new) for old, new in zip(outputs or results, results, strict=True)]
            return outputs

        return replay


@contextlib.contextmanager
def gpu(monkeypatch, free=6 << 30, whole=8 << 30):
    """Makes PyTorch report a GPU. Interpreted kernels insist that their tensors are on it."""
    answers = {"is_available": True, "current_device": 0, "get_device_capability": (8, 0), "empty_cache": None}
    answers["get_device_name"] = "A stand-in"
    for name, answer in (answers | {"mem_get_info": (free, whole), "memory_reserved": 0}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    _guard_kernels(monkeypatch)
    with Gpu() as mode:
        yield mode


def _guard_kernels(monkeypatch):
    from triton.runtime import interpreter

    run, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang

    def guarded(self, *arguments, **settings):
        assert all(isinstance(value, OnGpu) for value in arguments if isinstance(value, Tensor)), (
            "a pointer to the host"
        )
        with torch._C.DisableTorchFunction():
            plain = [value.as_subclass(Tensor) if isinstance(value, Tensor) else value for value in arguments]
            return run(self, *plain, **settings)

    def patch_once(function):
        """Patching the language anew for every call inside a kernel would take most of these tests' time."""
        if function.__module__ not in _patched:
            _patched.add(function.__module__)
            patch_language(function)
        return types.SimpleNamespace(restore=lambda: None)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", guarded)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)


_patched = set()
