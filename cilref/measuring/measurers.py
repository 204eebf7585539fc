"""Run a network on every masked copy of every probe, and save Eq. 1 of its outputs."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cilref.commands.options import LEARNERS
from cilref.config import Config, Probing, digest
from cilref.data.storage import digests
from cilref.enumeration.calling import measurable
from cilref.enumeration.modes import exact_mode
from cilref.enumeration.outputs import all_outputs
from cilref.forgetting import extended_head
from cilref.interactions import log_odds, mask
from cilref.measuring.images import DataImages, Images, Probe
from cilref.networks import Network
from cilref.runs.outputs import SavedOutputs
from cilref.runs.store import Run

# From a probe, and the features already computed for it, to the logits of all its masked copies.
_Enumerate = Callable[[Tensor, dict[nn.Module, Tensor]], Tensor]


@dataclass
class Foreign:
    """A model that was trained elsewhere, and its logits' columns for the classes seen so far."""

    model: Callable[..., Any]
    columns: Sequence[int]

    @contextmanager
    def called(self, x: Tensor, float64: bool = False) -> Iterator[tuple[Any, Any]]:
        """Gives the function from a batch to those logits, and one that moves inputs to the model.

        x is any one input, with which the model shows its device.
        """
        with measurable(self.model, float64=float64) as f:
            f(x[None].contiguous())
            yield (lambda batch: f(batch.contiguous())[:, list(self.columns)]), f.placed


@dataclass
class Measurer:
    """It measures `Foreign` networks, in one way. What the folder already holds is not redone."""

    run: Run
    config: Config
    probing: Probing
    images: Images
    on_probe: Callable[[bool], None]  # is told whether the probe was measured just now
    # It gets k, t and the number of probes so far. A control has none, and keeps outputs alone.
    on_pair: Callable[[int, int, int], None] | None
    live: bool = False  # must each step be measured at once?

    def __post_init__(self) -> None:
        self._is_control = self.on_pair is None
        self._store = SavedOutputs.of(self.run, self.probing)
        self._variables = self.images.variables(self.probing)

    def add(self, t: int, network: Any, steps: Sequence[int]) -> None:
        """Measure network t on the probes of these steps."""
        float64 = self.probing.precision == "float64"
        with network.called(self.images.baseline, float64) as (f, placed):

            def logits(x: Tensor, _: object) -> Tensor:
                return self._all_outputs(f, *self._inputs(x, placed))

            for k in steps:
                self._measure(k, {t: logits})

    def gives_saved_outputs(self, t: int, network: Foreign) -> bool:
        """On a few masked copies of each step's first probe, up to rounding."""
        steps = [k for k in range(1, t + 1) if self._store.has(k, 0, t)]
        with network.called(self.images.baseline) as (f, placed):
            return all(self._repeats(k, t, f, placed) for k in steps)

    def _repeats(self, k: int, t: int, f: Any, placed: Callable[[Tensor], Tensor]) -> bool:
        subsets = torch.tensor([0, 1, 2**self._store.n - 1])
        probe = next(self.images.probes(k, self.probing))
        x, baseline = self._inputs(probe.x, placed)
        masked = mask(x, baseline, self._variables.to(x.device), subsets.to(x.device))
        logits = torch.cat([f(one) for one in masked.split(1)]).cpu()
        saved = self._store.values(k, 0, t)[subsets]
        size = 1 + saved.abs().max() + logits[:, probe.label].abs().max().nan_to_num(posinf=0)
        return bool((log_odds(logits, probe.label) - saved).abs().max() <= 1e-4 * size)

    def _measure(self, k: int, networks: Mapping[int, _Enumerate]) -> None:
        """The probes of step k, each under all these networks in turn."""
        if not self._is_control:
            self._save_setup()
        for i, probe in enumerate(self.images.probes(k, self.probing)):
            if not self._is_control and not self._store.has_probe(k, i):
                self._store.save_probe(k, i, label=probe.label, **probe.details())
            self._measure_probe(k, i, probe, networks)
            if self.on_pair:
                for t in networks:
                    self.on_pair(k, t, i + 1)

    def _measure_probe(
        self, k: int, i: int, probe: Probe, networks: Mapping[int, _Enumerate]
    ) -> None:
        features: dict[nn.Module, Tensor] = {}  # each branch's, kept for the next network
        for t, enumerate_logits in networks.items():
            is_new = not self._store.has(k, i, t)
            if is_new:
                logits = enumerate_logits(probe.x, features).cpu()
                old_classes = sum(self.config.steps[:k]) if k < t else None
                self._store.write(k, i, t, logits, probe.label, old_classes)
            self.on_probe(is_new)

    def _save_setup(self) -> None:
        setup: dict[str, Any] = {"baseline": self.images.baseline.cpu()}
        if all(isinstance(patch, int) for patch in self.probing.patches):
            setup["patches"] = self.probing.patches
        self._store.save_setup(**setup)

    def _inputs(self, x: Tensor, placed: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """x and the baseline where the network is, with the other cells as the probing has them."""
        x = placed(x)
        baseline = placed(self.images.baseline)
        if self.probing.other_cells == "masked":
            x = x.where(self._variables.to(x.device) != 0, baseline)
        return x, baseline

    def _all_outputs(self, f: Any, x: Tensor, baseline: Tensor, ours: bool = False) -> Tensor:
        n = self._store.n
        highest = self.probing.max_order
        return all_outputs(f, x, baseline, self._variables, n, ours=ours, max_order=highest)


class LearnerMeasurer(Measurer):
    """It measures the networks of a learner, whose parts it knows. So it also gives Eq. 21.

    A frozen branch is enumerated once for all the networks that have it. Its features are too large
    to keep until the next step, so those networks wait for the last of them, unless `live`.
    """

    images: DataImages

    def __post_init__(self) -> None:
        super().__post_init__()
        self._dtype = getattr(torch, self.probing.precision)
        self._device = self.images.data.device
        if self._dtype == torch.float64 and self._device.type == "mps":  # it has no float64
            self._device = torch.device("cpu")
        self._ours = self.config.learner in LEARNERS and self.config.backbone != "pretrained"
        self._waiting: dict[int, nn.Module] = {}  # by step: the networks that are not yet measured
        self._last_measured: nn.Module | None = None
        self._branches: dict[str, nn.Module] = {}  # of all those networks, by content

    def add(self, t: int, network: Any, steps: Sequence[int]) -> None:
        earlier_branches = list(self._branches.values())
        network = self._snapshot(network)
        self._waiting[t] = network
        keeps_a_branch = any(branch in earlier_branches for branch in _separable(network))
        is_due = self.live or self._is_control or t == len(self.config.steps)
        if (t == 1 or keeps_a_branch) and not is_due:
            return  # it waits for the later networks, which may have its branches too

        with exact_mode(network):
            for k in steps:
                networks = self._networks_for(k)
                self._measure(k, {t: partial(self._logits, each) for t, each in networks.items()})
        self._waiting = {}
        self._last_measured = network
        kept = _separable(network)
        self._branches = {name: each for name, each in self._branches.items() if each in kept}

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

    def _networks_for(self, k: int) -> dict[int, nn.Module]:
        """By step: the waiting networks that know step k's classes, and the one of Eq. 21."""
        networks = {t: network for t, network in self._waiting.items() if t >= k}
        if k in self._waiting and not self._is_control:
            previous = self._waiting.get(k - 1, self._last_measured)
            extended = self._extended(previous, k)
            if extended is not None:
                networks[k - 1] = extended
        return networks

    def _logits(self, network: nn.Module, x: Tensor, features: dict[nn.Module, Tensor]) -> Tensor:
        x, baseline = self._inputs(x, lambda each: each.to(self._device).to(self._dtype))

        def outputs(module: nn.Module) -> Tensor:
            return self._all_outputs(module, x, baseline, self._ours)

        branches = _separable(network)
        if not branches:
            return outputs(network)
        assert isinstance(network, Network)
        for branch in branches:
            if branch not in features:
                features[branch] = outputs(branch)
        parts = zip(*(features[branch].split(1024) for branch in branches), strict=True)
        return torch.cat([network.head(torch.cat(part, dim=1)) for part in parts])

    def _extended(self, previous: nn.Module | None, k: int) -> nn.Module | None:
        """f_{k−1} with outputs for the classes of step k, which Eq. 21 needs, if it can have them.

        A closed-form head on unchanged features has its own update, which gives f_k.
        """
        if type(previous) is not Network:
            return None
        if all(self._store.has(k, i, k - 1) for i in range(self.probing.probes)):
            return previous  # its outputs are all saved, so it will not be run
        if _takes_new_rows(previous.head):
            return _with_new_rows(previous, self._training_features(previous, k))
        current = self._waiting[k]
        branches = _separable(previous)
        return current if branches and branches == _separable(current) else None

    def _training_features(self, network: nn.Module, k: int) -> list[Tensor]:
        """Of each class of step k. They are computed as in training, in float32."""
        if self._dtype == torch.float64:
            network = copy.deepcopy(network).float().to(self.images.data.device)
        return [each.to(self._device) for each in self.images.training_features(network, k)]


def _with_new_rows(network: Network, features: list[Tensor]) -> Network:
    """The network with an output for each new class, given that class's training features."""
    head: Any = copy.deepcopy(network.head)
    if isinstance(head, nn.Linear):
        bias = head.weight.new_zeros(head.out_features) if head.bias is None else head.bias
        means = torch.stack([each.mean(dim=0) for each in features])
        head.weight, head.bias = map(nn.Parameter, extended_head(head.weight, bias, means))
        head.out_features += len(means)
    else:
        head.anticipate(features)
    extended = Network(network.branches, head)
    extended.trunk = network.trunk
    return extended


def _takes_new_rows(head: nn.Module) -> bool:
    """Can it be given outputs for new classes from their features alone?"""
    return type(head) is nn.Linear or hasattr(head, "anticipate")


def _separable(network: nn.Module) -> list[nn.Module]:
    """The branches, if each reads the input itself and so can be enumerated alone."""
    if type(network) is Network and type(network.trunk) is nn.Identity:
        return list(network.branches)
    return []
