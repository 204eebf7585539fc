"""Enumerate each (network, probe) pair, and a branch that steps share once for all of them."""

import copy
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn

from cilref.config import LEARNERS, RunError, digest
from cilref.data.tensors import Data, draw_probes, sample_by_class
from cilref.enumeration.classifiers import all_outputs, exact_mode
from cilref.enumeration.paths import shared_outputs
from cilref.files import digests
from cilref.forgetting import extended_head
from cilref.interactions import log_odds
from cilref.networks import Network
from cilref.runs.planning import Plan
from cilref.runs.probes import Probes, Tally
from cilref.splits import step_classes
from cilref.training import features_of

_OnProbe = Callable[[bool], None]  # whether it is new


class Measurer:
    """Give it each step's network with `add`. It measures at once, so that charts are live.

    But networks that share a frozen branch wait for the last of them, and are then measured probe
    by probe: a branch's features are too large to keep for all probes until the next step.
    """

    def __init__(
        self, plan: Plan, data: Data, on_probe: _OnProbe, on_tally: Callable[[], None]
    ) -> None:
        self.tally, probing = Tally(), plan.probing
        self._config, self._probing, self._data = plan.config, probing, data
        self._on_probe, self._on_tally = on_probe, on_tally
        self._store = Probes.of(plan.run, probing)
        self._dtype = getattr(torch, probing.precision)
        on_cpu = self._dtype == torch.float64 and data.device.type == "mps"  # it has no float64
        self._device = torch.device("cpu") if on_cpu else data.device
        self._variables = data.variables(probing.patches)
        self._samples = getattr(data, probing.images)
        self._networks: dict[int, nn.Module] = {}
        self._branches: dict[str, nn.Module] = {}  # by content
        self._waiting: list[int] = []
        self._ours = plan.config.learner in LEARNERS and plan.config.backbone != "pretrained"
        # The tables of a shallow network are too small to fill a GPU.
        shallow = self._ours and plan.config.backbone in ("resnet8w8", "resnet8")
        self._together = 8 if shallow and self._device.type != "cpu" and self._store.n <= 12 else 1

    def add(self, t: int, network: nn.Module) -> None:
        known = {id(branch) for branch in self._branches.values()}
        self._networks[t] = network = self._snapshot(network)
        self._waiting.append(t)
        shares = any(id(branch) in known for branch in _separable(network))
        if t == len(self._config.steps) or (t > 1 and not shares):
            baseline = self._data.baseline.cpu()
            self._store.save("setup", patches=self._probing.patches, baseline=baseline)
            with exact_mode(network):
                for k in range(1, t + 1):
                    self._measure(k)
            self._networks, self._waiting = {t: network}, []
            self._branches = {c: b for c, b in self._branches.items() if b in _separable(network)}

    def add_only(self, t: int, network: nn.Module, steps: Iterable[int]) -> None:
        """In place of `add`, for a control: the probes of these steps, and no tally."""
        snapshot = cache(lambda: self._snapshot(network))
        for k in steps:
            for numbers, x, labels in self._probes(k):
                if fresh := not all(self._store.has(k, i, t) for i in numbers):
                    with exact_mode(snapshot()):
                        self._write(k, t, numbers, self._logits(snapshot(), x, {}), labels)
                for _ in numbers:
                    self._on_probe(fresh)
        self._branches = {}

    def _snapshot(self, network: nn.Module) -> nn.Module:
        """A copy in the measuring precision, whose branches are earlier copies' if unchanged."""
        memo: dict[int, nn.Module] = {}
        for branch in _separable(network):
            content = digest(digests(branch.state_dict()))
            if content not in self._branches:
                self._branches[content] = copy.deepcopy(branch)
            memo[id(branch)] = self._branches[content]
        snapshot = copy.deepcopy(network, memo).eval()
        return snapshot.to(self._device).double() if self._dtype == torch.float64 else snapshot

    def _measure(self, k: int) -> None:
        """The probes of step k, under every waiting network that knows their classes."""
        steps = [t for t in self._waiting if t >= k]
        if k in self._waiting and k > 1 and self._can_anticipate(k):
            steps.append(k - 1)
        network = cache(lambda t: self._networks[t] if t >= k else self._anticipating(k))
        began, wait = time.monotonic(), 1.0
        for numbers, x, labels in self._probes(k):
            for i, image, label in zip(numbers, x, labels, strict=True):
                self._store.save(f"step-{k}/{i}", label=label, image=self._data.picture(image))
            features: dict[nn.Module, Tensor] = {}
            for t in steps:
                if fresh := not all(self._store.has(k, i, t) for i in numbers):
                    self._write(k, t, numbers, self._logits(network(t), x, features), labels)
                for _ in numbers:
                    self._on_probe(fresh)
            # A tally starts afresh as the normaliser moves, so they thin out as probes add up.
            if numbers.stop == len(self._indices[k]) or time.monotonic() - began > wait:
                wait = 2 * (time.monotonic() - began)
                for t in steps:
                    self.tally.update(self._store, k, t, numbers.stop)
                self._on_tally()

    def _write(self, k: int, t: int, numbers: range, logits: Tensor, labels: list[int]) -> None:
        for i, z, label in zip(numbers, logits.split(2**self._store.n), labels, strict=False):
            if not (values := log_odds(z.cpu(), label)).isfinite().all():
                raise RunError("a network's outputs on masked images are not finite")
            self._store.write(k, i, t, values, z)

    def _logits(self, network: nn.Module, x: Tensor, features: dict[nn.Module, Tensor]) -> Tensor:
        """On all masked copies of each image. `features` has the branches done so far for them."""
        inputs = self._data.normalise(x), self._data.baseline
        x, baseline = (each.to(self._device).to(self._dtype) for each in inputs)
        if self._probing.other_cells == "masked":
            x = x.where(self._variables.to(x.device) != 0, baseline)

        def outputs(module: nn.Module) -> Tensor:
            game = baseline, self._variables, self._store.n
            if self._together == 1:
                return all_outputs(module, x[0], *game, self._ours)
            filled = torch.cat([x] * self._together)[
                : self._together
            ]  # one shape, and so one rounding
            return shared_outputs(module, filled, *game)

        if not (branches := _separable(network)):
            return outputs(network)
        assert isinstance(network, Network)
        features.update({branch: outputs(branch) for branch in branches if branch not in features})
        parts = zip(*(features[branch].split(1024) for branch in branches), strict=True)
        return torch.cat([network.head(torch.cat(part, dim=1)) for part in parts])

    def _probes(self, k: int) -> Iterator[tuple[range, Tensor, list[int]]]:
        """Step k's, as many at a time as share a pass: their numbers, samples and labels."""
        groups = self._indices[k].split(self._together)
        for j, (group, x) in enumerate(
            zip(groups, self._samples.load(groups, "none"), strict=True)
        ):
            first = j * self._together
            yield range(first, first + len(group)), x, self._samples.labels[group].tolist()

    @cached_property
    def _indices(self) -> dict[int, Tensor]:
        probing, labels = self._probing, self._samples.labels
        trained_on = self._config.per_class if probing.images == "train" else None
        return {
            k: draw_probes(
                sample_by_class(labels, classes, trained_on), probing.probes, probing.seed
            )
            for k, classes in enumerate(step_classes(self._config.steps), 1)
        }

    def _classes(self, k: int) -> range:
        return step_classes(self._config.steps)[k - 1]

    def _can_anticipate(self, k: int) -> bool:
        previous, current = self._networks[k - 1], self._networks[k]
        if type(previous) is not Network:
            return False
        unchanged = _separable(previous) and _separable(previous) == _separable(current)
        return _extends(previous.head) or bool(unchanged)

    @torch.no_grad()
    def _anticipating(self, k: int) -> nn.Module:
        """f_{k−1} with outputs for the classes of step k, which Eq. 21 needs.

        A closed-form head on unchanged features has its own update, which gives f_k.
        """
        previous, data = self._networks[k - 1], self._data
        assert isinstance(previous, Network)
        if not _extends(previous.head):
            return self._networks[k]
        single = (
            copy.deepcopy(previous).float().to(data.device)
            if self._dtype == torch.float64
            else previous
        )
        by_class = sample_by_class(data.train.labels, self._classes(k), self._config.per_class)
        features = [features_of(single, data, each, self._config.batch_size) for each in by_class]
        features = [z.to(self._device) for z in features]
        head: Any = copy.deepcopy(previous.head)
        if isinstance(head, nn.Linear):
            bias = head.weight.new_zeros(head.out_features) if head.bias is None else head.bias
            means = torch.stack([z.mean(dim=0) for z in features])
            head.weight, head.bias = map(nn.Parameter, extended_head(head.weight, bias, means))
            head.out_features += len(means)
        else:
            head.anticipate(features)
        extended = Network(previous.branches, head)
        extended.trunk = previous.trunk
        return extended


def _extends(head: nn.Module) -> bool:
    """Can it be given outputs for new classes from their features alone?"""
    return type(head) is nn.Linear or hasattr(head, "anticipate")


def _separable(network: nn.Module) -> list[nn.Module]:
    """The branches, if each reads the input itself and so can be enumerated alone."""
    if type(network) is Network and type(network.trunk) is nn.Identity:
        return list(network.branches)
    return []
