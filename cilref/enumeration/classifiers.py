"""Anyone's classifier: call it so that f(x_S) is the model on x_S alone, by the fastest path."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from cilref.config import MAX_SIZE, MAX_VARIABLES, InputError
from cilref.enumeration.paths import plain_outputs, shared_outputs
from cilref.interactions import harsanyi, log_odds, mask, patch_variables
from cilref.splits import draw_patches


def extract_interactions(
    model: nn.Module,
    image: Tensor,
    label: int,
    patches: Sequence[int] | None = None,
    baseline: Tensor | None = None,
) -> Tensor:
    """The interactions I(S) of Eq. 2 in one prediction, unnormalised. -> float64 [2**n].

    model: [B, C, H, W] -> logits, or a dict with "logits". It runs in eval mode, on its own device,
    and is left as it was. image, baseline: [C, H, W], as the model takes them; the baseline
    defaults to zeros. patches: row-major cells of the 8×8 grid, by default the 12 that runs use;
    bit i of S is patches[i].
    """
    patches = draw_patches() if patches is None else [int(cell) for cell in patches]
    baseline = torch.zeros_like(image) if baseline is None else baseline
    if not 1 <= len(patches) <= MAX_VARIABLES:
        raise InputError(
            f"{len(patches)} patches: n is at least 1, and its limit is {MAX_VARIABLES}"
        )
    if image.dim() != 3 or baseline.shape != image.shape or not image.is_floating_point():
        raise InputError(
            "the image and the baseline must be float tensors of one shape [C, H, W], not "
            f"{image.dtype} {list(image.shape)} and {list(baseline.shape)}"
        )
    if max(image.shape[1:]) > MAX_SIZE:
        raise InputError(f"an image of {[*image.shape[1:]]} is over the limit, {MAX_SIZE} pixels")
    variables = patch_variables(patches, image.shape[1], image.shape[2])
    tensors = chain(model.parameters(), model.buffers())
    like = next((tensor for tensor in tensors if tensor.is_floating_point()), image)
    if like.device.type == "mps":
        raise InputError("mps has no float64, which Eq. 2 needs: move the model to the CPU")
    if like.dtype.itemsize < 4:  # half precision would bury every order above the second
        model, like = copy.deepcopy(model).float(), like.float()
    with exact_mode(model):
        logits = all_outputs(model, image.to(like), baseline.to(like), variables, len(patches))
        return harsanyi(log_odds(logits, int(label))).to(image.device)


def all_outputs(
    model: nn.Module, x: Tensor, baseline: Tensor, variables: Tensor, n: int, ours: bool = False
) -> Tensor:
    """model(x_S) for every S. Call it under `exact_mode`. `variables` is as in `mask`, on the CPU.

    f(x_S) means the model on x_S alone. So unless the model is `ours`, a path that batches must
    agree with one such pass, and a model that can branch on its input is never batched.
    """

    def f(batch: Tensor) -> Tensor:
        return logits_of(model(batch))

    is_image = x.dim() == 3 and variables.shape == x.shape[1:]
    paths = [shared_outputs, plain_outputs] if is_image else [plain_outputs]
    if ours:
        return paths[0](f, x, baseline, variables, n)
    subset = 2**n // 3  # every other variable
    one = mask(x, baseline, variables.to(x.device), torch.tensor([subset], device=x.device))
    _Watched.was_read = any(isinstance(m, torch.jit.ScriptModule) for m in model.modules())
    alone = _finite(f(one.clone().as_subclass(_Watched)).as_subclass(Tensor))[0]
    for path in () if _Watched.was_read else paths:
        with suppress(Exception):  # the last resort raises it again if it is the model's own
            if _agree((found := path(f, x, baseline, variables, n))[subset], alone):
                return _finite(found)
    if not _agree(f(one)[0], alone):
        raise InputError("the model gives different outputs for one input, even in eval mode")
    return _finite(plain_outputs(f, x, baseline, variables, n, batch=1))


@contextmanager
def exact_mode(model: nn.Module) -> Iterator[None]:
    """Eval mode and true float32: no autocast and no TF32. Everything is put back afterwards."""
    b: Any = torch.backends
    backends = [b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul, b.mkldnn.conv, b.mkldnn.matmul]
    precisions = [backend.fp32_precision for backend in backends]
    training = {module for module in model.modules() if module.training}
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        if training:
            model.eval()
        cpu, cuda = (torch.autocast(kind, enabled=False) for kind in ("cpu", "cuda"))
        with torch.no_grad(), cpu, cuda:
            yield
    finally:
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = precision
        if training:
            model.train(model in training)  # an overridden `train` may have more than flags to undo
            for module in model.modules():
                module.training = module in training


def logits_of(output: Any) -> Tensor:
    logits = output.get("logits") if isinstance(output, Mapping) else output
    if not isinstance(logits, Tensor) or len(logits.shape) != 2:
        found = (
            f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else type(output).__name__
        )
        raise InputError(
            f"the model must return logits [B, C] or a dict with 'logits', not {found}"
        )
    return logits


def _agree(found: Tensor, expected: Tensor) -> bool:
    rounding = 400 * torch.finfo(expected.dtype).eps * expected.abs().max()
    return found.shape == expected.shape and bool((found - expected).abs().max() <= rounding)


def _finite(outputs: Tensor) -> Tensor:
    if not outputs.isfinite().all():
        raise InputError("the model's outputs are not all finite")
    return outputs


class _Watched(Tensor):
    """Notes whether a model reads its input's values in Python, or reduces a batch to a number.

    Whatever is computed from it is watched too. TorchScript is out of its sight.
    """

    was_read = False
    NAMES = (
        "item tolist numpy equal allclose is_nonzero __array__ __bool__ __contains__ __float__ "
        "__index__ __int__ nonzero argwhere masked_select unique"
    ).split()
    READS = frozenset(getattr(o, name, None) for name in NAMES for o in (torch, Tensor))
    SELECTS = frozenset([Tensor.__getitem__, Tensor.where, torch.where])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            last = args[-1] if args else None
            scalar = isinstance(result, Tensor) and result.dim() == 0
            by_mask = isinstance(last, cls) and last.dtype == torch.bool  # x[m] and where(m)
        cls.was_read |= scalar or func in cls.READS or (by_mask and func in cls.SELECTS)
        return result
