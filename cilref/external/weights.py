"""`--checkpoints`: which file is which step, and which of its tensors are the module's."""

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import pairwise, takewhile
from pathlib import Path

from torch import Tensor, nn

from cilref import weights
from cilref.config import InputError, digest
from cilref.files import digests, load_object, python_file

_COPY = re.compile(r"(?<![a-z])(ema|swa|avg|old|prev|previous|teacher)(?![a-z])")
_Say = Callable[[str], None]
_Names = dict[str, str]  # one set of weights: from the module's names to the file's


def from_files(
    spec: str, files: Sequence[Path], choice: str | None, say: _Say
) -> tuple[Callable[[list[int]], nn.Module], list[str]]:
    """What `Given` takes as `build` and `code`, from `--model`, `--checkpoints` and `--weights`."""
    build, files, say_once = load_object(spec), in_order(files, say), cache(say)

    if len({file.resolve() for file in files}) < len(files):
        say("Warning: one checkpoint is given for several steps.")

    def network(steps: list[int]) -> nn.Module:
        file = files[len(steps) - 1]
        try:
            model = build(steps)
        except Exception as error:
            raise InputError(f"{spec}({steps}) raised {error!r}") from error
        if not isinstance(model, nn.Module):
            raise InputError(f"{spec} returned {type(model).__name__}, not an nn.Module")
        return load_weights(model, file, choice, say_once)

    return network, [repr(python_file(spec)[0].read_bytes().splitlines())]


def in_order(files: Sequence[Path], say: _Say) -> Sequence[Path]:
    """Undo a shell's sorting, which puts task10 before task2. Any other order was meant."""
    names = [str(file) for file in files]
    shared = takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))
    stem = "".join(letters[0] for letters in shared).rstrip("0123456789")
    numbers = [int(found[0]) for name in names if (found := re.match(r"\d+", name[len(stem) :]))]
    if len(set(numbers)) < len(files) or numbers == sorted(numbers):
        return files
    # Punctuation counts by its code, not at all, or before the digits, as the locale has it.
    spellings = [[re.sub(r"[\W_]", mark, name) for name in names] for mark in (r"\g<0>", "", " ")]
    if all(spelling != sorted(spelling) for spelling in spellings):
        return files
    gaps = {b - a for a, b in pairwise(sorted(numbers))}
    evenly = gaps == {1} or (len(gaps) == 1 and len(files) > 2)
    if not (evenly or re.search(r"(task|step|stage|phase|session)[\W_]?$", stem, re.IGNORECASE)):
        say(f"Warning: the checkpoints are taken as given, though their numbers run {numbers}.")
        return files
    files = [file for _, file in sorted(zip(numbers, files, strict=True))]
    say(f"Taking the checkpoints in the order of their numbers: {', '.join(map(str, files))}")
    return files


def load_weights(
    model: nn.Module, file: Path, choice: str | None = None, say: _Say = lambda _: None
) -> nn.Module:
    """Load the one set of weights that fits, or the one that `choice` names."""
    saved, wanted = weights.read(file), model.state_dict(keep_vars=True)
    label, names, others = _chosen(file, saved, wanted, choice)
    source = str(file) if label == "." else f"{label} in {file}"
    hint = f" --weights can choose {' or '.join(others)} instead." if others else ""
    state = OrderedDict((name, saved.tensors[key]) for name, key in names.items())
    vars(state).update(vars(wanted))  # the modules' versions, which some of them insist on
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        faults = [line.strip()[:400] for line in str(error).splitlines()[1:]]
        more = f" And {len(faults) - 6} more." if len(faults) > 6 else ""
        raise InputError(
            f"{source} does not fit the model. {' '.join(faults[:6])}{more}{hint}"
        ) from error
    if unused := _left_out(saved, set(names.values())):
        say(f"Read {source}, and left out {', '.join(unused)}.{hint}")
    elif label != ".":
        say(f"Read {source}.")
    return model


def _chosen(
    file: Path, saved: weights.Saved, wanted: Mapping[str, Tensor], choice: str | None
) -> tuple[str, _Names, list[str]]:
    """The label and the names of the closest set, and the labels of different ones that fit."""
    sets, whole = _sets(saved, wanted)

    def state(label: str) -> dict[str, Tensor]:
        return {name: saved.tensors[sets[label][name]] for name in wanted if name in sets[label]}

    @cache
    def content(label: str) -> str:
        return digest(digests(state(label)))

    def distinct(labels: list[str]) -> list[str]:
        return [a for i, a in enumerate(labels) if content(a) not in map(content, labels[:i])]

    def rank(label: str) -> tuple[bool, int, bool]:
        """A dict that fits as it stands comes before one under a prefix or in parts."""
        return label in fitting, len({sets[label][name] for name in state(label)}), label in whole

    fitting = [label for label in sets if _fits(state(label), wanted)]
    if whole & {*fitting} and all(map(_COPY.search, whole & {*fitting})):
        whole = set()
    allowed = [label for label in sets if choice is None or f".{choice}." in f".{label}."]
    if choice in sets:
        allowed = [choice]
    if not allowed:
        known = ", ".join(distinct(fitting) or list(sets)[:6])
        raise InputError(f"{file} has no weights called {choice}, only {known}")
    best = max(allowed, key=rank)
    if len(equals := distinct([label for label in allowed if rank(label) == rank(best)])) > 1:
        raise InputError(
            f"{file} holds several sets of weights ({', '.join(equals)}): choose one, as in "
            f"--weights {best}"
        )
    # The same weights may be found again without their wrapper's own, such as an EMA's counter.
    same = [label for label in fitting if label != best and content(label) == content(best)]
    names = min((sets[label] for label in (best, *same)), key=len)
    return best, names, distinct([best, *fitting])[1:]


def _sets(saved: weights.Saved, wanted: Mapping[str, Tensor]) -> tuple[dict[str, _Names], set[str]]:
    """Each place that may hold the module, by its label, and which of them are one whole dict."""
    plain = {_unwrapped(name): name for name in wanted}
    plain = plain if len(plain) == len(wanted) else {}
    children = {_unwrapped(name).partition(".")[0] for name in wanted}

    def own(name: str) -> str:
        return name if name in wanted else plain.get(_unwrapped(name), name)

    def named(prefix: str, keys: list[str]) -> _Names:
        names = {own(key.removeprefix(prefix)): key for key in keys}
        tied = {id(wanted[name]): key for name, key in names.items() if name in wanted}
        # safetensors keeps only one name of a tensor that has several
        return {name: tied[id(t)] for name, t in wanted.items() if id(t) in tied} | names

    dicts: dict[str, list[str]] = {}
    for key, home in saved.homes.items():
        dicts.setdefault(home, []).append(key)
    found = {home: named(home, keys) for home, keys in dicts.items()}
    whole = set(found)
    counts = weights.prefixes(saved.tensors, lambda name: own(name) in wanted)
    likely = [p for p in counts if 2 * counts[p] > len({id(t) for t in wanted.values()})]
    for prefix in likely:
        homes = weights.under(saved.homes, prefix)
        parts = {h for name, h in homes.items() if _unwrapped(name).partition(".")[0] in children}
        keys = [prefix + name for name, home in homes.items() if home in parts]
        # A module may keep a copy of itself, as old_net, beside its own layers.
        copies = tuple(
            p for p in likely if p != prefix and p.startswith(prefix) and counts[p] >= len(wanted)
        )
        names = named(prefix, [key for key in keys if not key.startswith(copies)])
        if not names.keys() >= wanted.keys():
            names = named(prefix, keys)
        as_saved = found.get(prefix, {})
        if names != as_saved and as_saved.keys() != wanted.keys():
            found[prefix] = names
            whole.discard(prefix)
    places = [p for p in found if found[p].keys() & wanted.keys()] or list(found)[:1]
    return {_label(p): found[p] for p in places}, {_label(p) for p in whole}


def _fits(state: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> bool:
    return all(
        name in state and (nn.parameter.is_lazy(tensor) or state[name].shape == tensor.shape)
        for name, tensor in wanted.items()
    )


def _left_out(saved: weights.Saved, used: set[str]) -> list[str]:
    """The shortest names that cover the unused tensors, such as "optimizer" and "model.old_net"."""

    def paths(key: str) -> list[str]:
        return [key[: dot.start()] for dot in re.finditer(r"\.|$", key)]

    taken = {path for key in used for path in paths(key)}
    unused = (key for key in saved.tensors if key not in used)
    return sorted({next((p for p in paths(key) if p not in taken), key) for key in unused})


def _label(prefix: str) -> str:
    return prefix.removesuffix(".") or "."


def _unwrapped(name: str) -> str:
    """Without the prefixes that DataParallel and torch.compile add."""
    return ".".join(part for part in name.split(".") if part not in ("module", "_orig_mod"))
