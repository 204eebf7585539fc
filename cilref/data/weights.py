"""Putting the weights of someone's checkpoint into their model.

A checkpoint may hold several sets of weights, such as a model and its moving average. A set is
known by the prefix of its keys, and its label is that prefix as people write it, or "." for none.
"""

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path

from torch import Tensor, nn

from cilref.config import InputError, digest
from cilref.data import importing, weight_files
from cilref.data.checkpoint_order import in_order
from cilref.data.importing import python_file
from cilref.data.storage import digests

_Say = Callable[[str], None]
_State = Mapping[str, Tensor]
_Keys = dict[str, str]  # for each of the model's names, its key in the file


def from_files(
    model: str, files: Sequence[Path], weights: str | None, say: _Say
) -> tuple[Callable[[list[int]], nn.Module], list[str]]:
    """From `analyze`'s flags: a function from the steps so far to their network, and its code."""
    ordered = in_order(files)
    build = importing.load(model)
    say_once = cache(say)
    if ordered != list(files):
        say(f"Taking the checkpoints in the order of their numbers: {', '.join(map(str, ordered))}")

    def network(steps: list[int]) -> nn.Module:
        try:
            module = build(steps)
        except Exception as error:
            raise InputError(f"{model}({steps}) raised {error!r}") from error
        if not isinstance(module, nn.Module):
            raise InputError(f"{model} returned {type(module).__name__}, not an nn.Module")
        return load_weights(module, ordered[len(steps) - 1], weights, say_once)

    return network, [repr(python_file(model)[0].read_bytes().splitlines())]


def load_weights(
    model: nn.Module, file: Path, choice: str | None = None, say: _Say = lambda _: None
) -> nn.Module:
    """Load the one set of weights in the file that fits the model, or the one that is chosen."""
    saved = weight_files.read(file)
    wanted = model.state_dict(keep_vars=True)
    states = {
        label: {name: saved[key] for name, key in keys.items()}
        for label, keys in _sets(saved, wanted).items()
    }
    label = _only_fitting(_chosen(states, choice, file), wanted, file)
    source = str(file) if label == "." else f"{label} in {file}"
    state = OrderedDict(states[label])
    vars(state).update(vars(wanted))  # the modules' versions, which some of them insist on
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        faults = " ".join(line.strip()[:400] for line in str(error).splitlines()[1:7])
        raise InputError(f"{source} does not fit the model. {faults}") from error
    if len(state) < len(saved) or label != ".":
        say(f"Read {source}: {len(state)} of the file's {len(saved)} tensors.")
    return model


def _chosen(states: Mapping[str, _State], choice: str | None, file: Path) -> Mapping[str, _State]:
    """The set that `choice` labels, or else those with it as a part of their label."""
    if choice is None:
        return states
    if choice in states:
        return {choice: states[choice]}
    chosen = {label: state for label, state in states.items() if f".{choice}." in f".{label}."}
    if not chosen:
        raise InputError(f"{file} has no weights called {choice}, only {', '.join(states)}")
    return chosen


def _only_fitting(states: Mapping[str, _State], wanted: _State, file: Path) -> str:
    """The label of the one set that fits. If none does, loading the first will say why."""
    by_content: dict[str, str] = {}  # equal sets count as one
    for label, state in states.items():
        if _fits(state, wanted):
            content = digest(digests({name: state[name] for name in wanted}))
            by_content.setdefault(content, label)
    labels = list(by_content.values())
    if len(labels) > 1:
        raise InputError(
            f"{file} holds several sets of weights ({', '.join(labels)}): choose one, as in "
            f"--weights {labels[0]}"
        )
    return labels[0] if labels else next(iter(states))


def _fits(state: _State, wanted: _State) -> bool:
    return all(
        name in state and (nn.parameter.is_lazy(tensor) or state[name].shape == tensor.shape)
        for name, tensor in wanted.items()
    )


def _sets(saved: _State, wanted: _State) -> dict[str, _Keys]:
    """By label: each prefix that stands before all the model's names, or else before the most."""
    found = {
        prefix: keys | _tied(keys, wanted) for prefix, keys in _by_prefix(saved, wanted).items()
    }
    prefixes = [prefix for prefix, keys in found.items() if len(keys) == len(wanted)]
    if not prefixes:
        prefixes = [max(found, key=lambda prefix: len(found[prefix]))]
    taken = {key for prefix in prefixes for key in found[prefix].values()}
    spare = [key for key in saved if key not in taken]
    sets = {}
    for prefix in prefixes:
        label = prefix[:-1].replace("/", ".") or "."
        sets[label] = found[prefix] | _surplus(prefix, found[prefix], spare, wanted)
    return sets


def _by_prefix(saved: _State, wanted: _State) -> dict[str, _Keys]:
    """Every way to cut a key into a prefix and one of the model's names."""
    by_unwrapped = {_unwrapped(name): name for name in wanted}
    found: dict[str, _Keys] = {"": {}}
    for key in sorted(saved, key=len):
        for boundary in re.finditer(r"^|[./]", key):
            prefix = key[: boundary.end()]
            rest = key[boundary.end() :]
            name = rest if rest in wanted else by_unwrapped.get(_unwrapped(rest))
            if name:
                found.setdefault(prefix, {}).setdefault(name, key)
    return found


def _tied(keys: _Keys, wanted: _State) -> _Keys:
    """The other names of the same tensors, of which safetensors keeps only one."""
    by_tensor = {id(wanted[name]): key for name, key in keys.items()}
    return {
        name: by_tensor[id(tensor)]
        for name, tensor in wanted.items()
        if name not in keys and id(tensor) in by_tensor
    }


def _surplus(prefix: str, keys: _Keys, spare: list[str], wanted: _State) -> _Keys:
    """What was saved as part of the same module, but is not in the model. It makes loading fail."""
    children = {_unwrapped(name).partition(".")[0] for name in wanted}
    dicts = {key.rpartition("/")[0] for key in keys.values()}
    surplus = {}
    for key in spare:
        name = _unwrapped(key.removeprefix(prefix))
        is_beside = key.rpartition("/")[0] in dicts or name.partition(".")[0] in children
        is_counter = name == "n_averaged"  # of torch's AveragedModel
        if key.startswith(prefix) and is_beside and not is_counter:
            surplus[name] = key
    return surplus


def _unwrapped(key: str) -> str:
    """As a name, without the parts that DataParallel and torch.compile add."""
    return ".".join(part for part in re.split(r"[./]", key) if part not in ("module", "_orig_mod"))
