"""Run a network on every masked copy of every probe, and save Eq. 1 of its outputs."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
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
from cilref.measuring.images import DataImages, Images
from cilref.measuring.probes import Probes
from cilref.networks import Network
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
        self._store = Probes.of(self.run, self.probing)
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
        subsets = torch.tensor([0, 1, 2**self._store.n - 1])
        with network.called(self.images.baseline) as (f, placed):
            for k in (k for k in range(1, t + 1) if self._store.has(k, 0, t)):
                probe = next(self.images.probes(k, self.probing))
                x, baseline = self._inputs(probe.x, placed)
                masked = mask(x, baseline, self._variables.to(x.device), subsets.to(x.device))
                z = torch.cat([f(one) for one in masked.split(1)]).cpu()
                saved = self._store.values(k, 0, t)[subsets]
                size = 1 + saved.abs().max() + z[:, probe.label].abs().max().nan_to_num(posinf=0)
                if not (log_odds(z, probe.label) - saved).abs().max() <= 1e-4 * size:
                    return False
        return True

    def _measure(self, k: int, networks: Mapping[int, _Enumerate]) -> None:
        """The probes of step k, each under all these networks in turn."""
        store = self._store
        if not self._is_control:
            are_cells = all(isinstance(patch, int) for patch in self.probing.patches)
            setup = {"patches": self.probing.patches} if are_cells else {}
            store.save("setup", baseline=self.images.baseline.cpu(), **setup)
        for i, probe in enumerate(self.images.probes(k, self.probing)):
            if not self._is_control:
                store.save(f"step-{k}/{i}", label=probe.label, **probe.saved)
            features: dict[nn.Module, Tensor] = {}  # each branch's, kept for the next network
            for t, logits in networks.items():
                if fresh := not store.has(k, i, t):
                    old = sum(self.config.steps[:k]) if k < t else None
                    store.write(k, i, t, logits(probe.x, features).cpu(), probe.label, old)
                self.on_probe(fresh)
            if self.on_pair:
                for t in networks:
                    self.on_pair(k, t, i + 1)

    def _inputs(self, x: Tensor, placed: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """x and the baseline where the network is, with the other cells as the probing has them."""
        x, baseline = placed(x), placed(self.images.baseline)
        if self.probing.other_cells == "masked":
            x = x.where(self._variables.to(x.device) != 0, baseline)
        return x, baseline

    def _all_outputs(self, f: Any, x: Tensor, baseline: Tensor, ours: bool = False) -> Tensor:
        game = x, baseline, self._variables, self._store.n
        return all_outputs(f, *game, ours=ours, max_order=self.probing.max_order)


class LearnerMeasurer(Measurer):
    """It measures the networks of a learner, whose parts it knows. So it also gives Eq. 21.

    A frozen branch is enumerated once for all the networks that have it. Its features are too large
    to keep until the next step, so those networks wait for the last of them, unless `live`.
    """

    images: DataImages

    def __post_init__(self) -> None:
        super().__post_init__()
        config, device = self.config, self.images.data.device
        self._dtype = getattr(torch, self.probing.precision)
        on_cpu = self._dtype == torch.float64 and device.type == "mps"  # it has no float64
        self._device = torch.device("cpu") if on_cpu else device
        self._networks: dict[int, nn.Module] = {}
        self._branches: dict[str, nn.Module] = {}  # by content
        self._waiting: list[int] = []
        self._ours = config.learner in LEARNERS and config.backbone != "pretrained"

    def add(self, t: int, network: Any, steps: Sequence[int]) -> None:
        known = list(self._branches.values())
        self._networks[t] = network = self._snapshot(network)
        self._waiting.append(t)
        may_share = t == 1 or any(branch in known for branch in _separable(network))
        is_due = self.live or self._is_control or t == len(self.config.steps)
        if may_share and not is_due:
            return  # it is measured together with the later networks that have its branches
        with exact_mode(network):
            for k in steps:
                self._measure(k, self._networks_for(k))
        self._networks, self._waiting = {t: network}, []
        self._branches = {c: b for c, b in self._branches.items() if b in _separable(network)}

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

    def _networks_for(self, k: int) -> dict[int, _Enumerate]:
        """The waiting ones that know step k's classes and, under k − 1, that of Eq. 21."""
        found: dict[int, _Enumerate] = {
            t: partial(self._logits, self._networks[t]) for t in self._waiting if t >= k
        }
        if not self._is_control and k > 1 and k in self._waiting and self._can_extend(k):
            extended = cache(lambda: self._extended(k))
            found[k - 1] = lambda x, features: self._logits(extended(), x, features)
        return found

    def _logits(self, network: nn.Module, x: Tensor, features: dict[nn.Module, Tensor]) -> Tensor:
        x, baseline = self._inputs(x, lambda each: each.to(self._device).to(self._dtype))

        def outputs(module: nn.Module) -> Tensor:
            return self._all_outputs(module, x, baseline, self._ours)

        if not (branches := _separable(network)):
            return outputs(network)
        assert isinstance(network, Network)
        features.update({branch: outputs(branch) for branch in branches if branch not in features})
        parts = zip(*(features[branch].split(1024) for branch in branches), strict=True)
        return torch.cat([network.head(torch.cat(part, dim=1)) for part in parts])

    def _can_extend(self, k: int) -> bool:
        previous, current = self._networks[k - 1], self._networks[k]
        if type(previous) is not Network:
            return False
        unchanged = _separable(previous) and _separable(previous) == _separable(current)
        return _takes_new_rows(previous.head) or bool(unchanged)

    @torch.no_grad()
    def _extended(self, k: int) -> nn.Module:
        """f_{k−1} with outputs for the classes of step k, which Eq. 21 needs.

        A closed-form head on unchanged features has its own update, which gives f_k.
        """
        previous = single = self._networks[k - 1]
        assert isinstance(previous, Network)
        if not _takes_new_rows(previous.head):
            return self._networks[k]
        if self._dtype == torch.float64:
            single = copy.deepcopy(previous).float().to(self.images.data.device)
        features = [z.to(self._device) for z in self.images.training_features(single, k)]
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


def _takes_new_rows(head: nn.Module) -> bool:
    """Can it be given outputs for new classes from their features alone?"""
    return type(head) is nn.Linear or hasattr(head, "anticipate")


def _separable(network: nn.Module) -> list[nn.Module]:
    """The branches, if each reads the input itself and so can be enumerated alone."""
    if type(network) is Network and type(network.trunk) is nn.Identity:
        return list(network.branches)
    return []
