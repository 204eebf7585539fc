"""Someone else's checkpoint, loaded into their module without running any code from the file."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from cilref.config import InputError, digest
from cilref.files import Damaged, digests, read_tensors


def load_weights(model: nn.Module, file: Path) -> nn.Module:
    try:
        saved = read_tensors(file)
    except (Damaged, KeyError, IndexError) as error:
        raise InputError(
            f"{file} is damaged, or holds more than tensors and plain values. Checkpoints load "
            "with weights_only=True, so save model.state_dict() and not the model"
        ) from error
    wanted = model.state_dict()
    plain = {_unwrapped(name): name for name in wanted}
    plain = plain if len(plain) == len(wanted) else {}
    found = {}
    for where, saved_state in _state_dicts(saved, ""):
        names = (n if n in wanted else plain.get(_unwrapped(n), n) for n in saved_state)
        found[where] = dict(zip(names, saved_state.values(), strict=True))
    if not found:
        raise InputError(f"{file} holds no state dict")
    overlap = {where: len(state.keys() & wanted.keys()) for where, state in found.items()}
    best = [where for where in found if overlap[where] == max(overlap.values())]
    if overlap[best[0]] and len({digest(digests(found[where])) for where in best}) > 1:
        raise InputError(f"{file} holds several sets of weights ({', '.join(best)}): save only one")
    state = OrderedDict(found[best[0]])
    vars(state).update(vars(wanted))  # the modules' versions, which some of them insist on
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        faults = [line.strip()[:400] for line in str(error).splitlines()[1:]]
        more = f" And {len(faults) - 6} more." if len(faults) > 6 else ""
        raise InputError(f"{file} does not fit the model. {' '.join(faults[:6])}{more}") from error
    return model


def _state_dicts(saved: Any, where: str) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Every mapping of names to tensors, however deep."""
    if isinstance(saved, Mapping):
        state = {k: v for k, v in saved.items() if isinstance(k, str) and isinstance(v, Tensor)}
        if state:
            yield where or "the top level", state
        for key, value in saved.items():
            yield from _state_dicts(value, f"{where}[{key!r}]")


def _unwrapped(name: str) -> str:
    """Without the prefixes that DataParallel and torch.compile add."""
    return ".".join(part for part in name.split(".") if part not in ("module", "_orig_mod"))
