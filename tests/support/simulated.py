"""A simulated GPU: CPU tensors whose storage bears a mark, held to the rules of the real device.

docs/performance.md says what it shows, and what it cannot.
"""

import traceback
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten, CPU, MEMORY = torch.ops.aten, torch.device("cpu"), 16 * 2**30
MOVES = {Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as}
BOOKKEEPING = {torch._C._nn._parse_to, torch._has_compatible_shallow_copy_type, Tensor.data.__set__}
FROM_PYTHON = {torch.tensor, torch.as_tensor, Tensor.new_tensor}


class Simulated(TorchFunctionMode):
    """Within it, tensors can be on "cuda" or on "mps".

    `waits` lists the lines at which the host would have waited for the device. `card` is the
    current one, and `opened` holds those on which this process has a context. If `failure` is set,
    opening a card raises it.
    """

    def __init__(self, kind):
        super().__init__()
        self.device, self.waits = torch.device(kind, 0), []
        self.card = 0
        self.opened = set()
        self.failure = None

    def open(self, card):
        if self.failure:
            raise self.failure
        self.opened.add(card if isinstance(card, int) else card.index or 0)

    def set_card(self, card):
        self.open(card)
        self.card = card

    def memory_info(self, card):
        self.open(card)
        return MEMORY, MEMORY

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, subclasses = kwargs or {}, [kind for kind in types if kind is not Tensor]
        if subclasses and torch._C._is_torch_function_enabled():
            with self:  # a subclass's own code is simulated too
                return subclasses[0].__torch_function__(func, types, args, kwargs)
        if func in BOOKKEEPING:
            return func(*args, **kwargs)
        if func in MOVES:
            return self._move(func, *args, **kwargs)
        if func == Tensor.device.__get__:
            return self._place(args[0])
        if func in (Tensor.is_cpu.__get__, Tensor.is_cuda.__get__, Tensor.is_mps.__get__):
            return func.__self__.__name__ == f"is_{self._place(args[0]).type}"
        inputs = list(tensors([args, *kwargs.values()]))
        if kwargs.get("device") is not None:
            on_device, kwargs = self._means_device(kwargs["device"]), {**kwargs, "device": CPU}
            if func in FROM_PYTHON and on_device != any(map(marked, inputs)):
                self.wait()
                return self._put(func(*args, **kwargs).clone(), on_device)
        elif not any(map(marked, inputs)):
            return func(*args, **kwargs)
        else:
            on_device = self._check(func, inputs, kwargs)
        if not on_device:
            return func(*args, **kwargs)
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"a CPU generator cannot draw on {self.device}")
        with Kernels(self):
            result = func(*args, **kwargs)
        for tensor in tensors(result):
            self._put(tensor, True)
        return result

    def wait(self):
        frames = (frame for frame, _ in traceback.walk_stack(None))
        ours = next(
            f for f in frames if not f.f_globals["__name__"].startswith(("torch", __name__))
        )
        self.waits.append(f"{ours.f_globals['__name__']}:{ours.f_lineno}")

    def _check(self, func, inputs, kwargs):
        """Of a call with a tensor on the device. Is its result there?"""
        if func in (Tensor.numpy, Tensor.__array__):
            raise TypeError(f"can't convert a tensor on {self.device} to numpy")
        if func in (Tensor.tolist, Tensor.new_tensor):
            self.wait()
        first = inputs[0]
        if self.device.type == "mps":
            check_for_mps(func, first, kwargs)
        if not any(t.dim() and not marked(t) for t in inputs):  # a CPU scalar goes with anything
            return marked(first) or func not in (Tensor.copy_, Tensor.__setitem__)
        if func is Tensor.copy_:
            self._copy(marked(first), kwargs.get("non_blocking"))
        elif func is Tensor.__getitem__ and marked(first):
            self.wait()  # the indices are copied over
        elif func is Tensor.__setitem__ and (marked(first) or not any(map(marked, inputs[:-1]))):
            self.wait()
        else:
            raise RuntimeError(f"{func.__name__} found two devices, {self.device} and cpu")
        return marked(first)

    def _move(self, func, tensor, *args, copy=False, **kwargs):
        if func in (Tensor.cpu, Tensor.cuda):
            args = (func.__name__,)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            device = self._place(args[0])
        on_device = marked(tensor) if device is None else self._means_device(device)
        if crosses := on_device != marked(tensor):
            self._copy(on_device, non_blocking)
        if crosses and marked(tensor) and dtype == torch.float64 and self.device.type == "mps":
            raise TypeError("mps has no float64: move to the CPU first, and convert there")
        layout = layout or torch.preserve_format
        moved = tensor.to(dtype or tensor.dtype, copy=copy or crosses, memory_format=layout)
        return self._put(moved, on_device)

    def _copy(self, to_device, non_blocking):
        if not non_blocking:
            self.wait()
        elif not to_device or self.device.type != "cuda":
            raise RuntimeError("a non-blocking copy is safe only from the CPU to CUDA")

    def _put(self, tensor, on_device):
        if on_device:
            self.open(self.device)
            if tensor.dtype == torch.float64 and self.device.type == "mps":
                raise TypeError("mps has no float64")
            tensor.untyped_storage().simulated = True
        return tensor

    def _place(self, tensor):
        return self.device if marked(tensor) else CPU

    def _means_device(self, device):
        kind = torch.device(device).type
        assert kind in ("cpu", "meta", self.device.type), f"{kind} is not simulated here"
        return kind == self.device.type


def check_for_mps(func, x, kwargs):
    learns = func is F.batch_norm and kwargs["training"] and x.requires_grad and x.dim() == 4
    if learns and not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last):
        raise RuntimeError("mps gives wrong gradients for channels-last activations")
    if func is F.grid_sample and kwargs["mode"] == "bicubic":
        raise RuntimeError("mps may lack bicubic sampling")


class Kernels(TorchDispatchMode):
    """Finds the waits inside a call: kernels that give a number, or a size that depends on data."""

    def __init__(self, simulated):
        super().__init__()
        self.simulated = simulated

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            waits = any(index.dtype == torch.bool for index in tensors(args[1]))
        else:
            tags = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
            waits = any(tag in func.tags for tag in tags) and not kwargs.get("output_size")
        if waits or func is aten._linalg_check_errors.default:
            self.simulated.wait()
        return func(*args, **kwargs)


def marked(tensor):
    return hasattr(tensor.untyped_storage(), "simulated")


def tensors(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors(item)


@pytest.fixture
def simulated_cuda(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the real GPU's tensors and the simulated ones would meet in caches")
    card = SimpleNamespace(total_memory=MEMORY)
    answers = {
        "device_count": 1, "synchronize": None, "get_device_name": "simulated",
        "get_device_properties": card, "memory_reserved": 0,
        "memory_allocated": 0, "max_memory_allocated": 0, "reset_peak_memory_stats": None,
    }  # fmt: skip
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    with Simulated("cuda") as simulated:
        monkeypatch.setattr(torch.cuda, "set_device", simulated.set_card)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: simulated.card)
        monkeypatch.setattr(torch.cuda, "mem_get_info", simulated.memory_info)
        yield simulated


@pytest.fixture
def simulated_mps(monkeypatch):
    available = cache(lambda: True)  # torch's own imports look for the cache around it
    monkeypatch.setattr(torch.backends.mps, "is_available", available)
    with Simulated("mps") as simulated:
        yield simulated


@pytest.fixture
def cuda(request):
    """Makes "cuda" work: it is the real device if there is one."""
    if not torch.cuda.is_available():
        request.getfixturevalue("simulated_cuda")
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"
