"""Appendix D: audio-visual learning on AVE, after Pian et al. 2023, from frozen encoders' features.

A clip is one tensor [1 + 8·patches, 768]: the audio feature, then the video tokens in time order.
Variables 0–7 are the video's 8 time slices, and 8–11 are four equal slices of the audio feature.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilref.config import InputError
from cilref.data.ave import AVE_FILES, Ave
from cilref.data.tensors import labels_for
from cilref.interactions import Patch
from cilref.learners import Finetune, Learner
from cilref.samples import Data, Samples
from cilref.training import Schedule, Step, fit

_TIMES = 8
_AUDIO_SLICES = 4


class AudioVisual(nn.Module):
    """The audio guides attention over the video's patches, then over its time slices."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.U_a, self.U_v, self.W_a, self.W_v = (nn.Linear(width, width) for _ in range(4))

    def forward(self, clips: Tensor) -> Tensor:
        a = clips[:, 0]  # [B, width]
        v = clips[:, 1:].unflatten(1, (_TIMES, -1))  # [B, time, patch, width]
        g = self.U_a(a).tanh()[:, None]
        h = self.U_v(v).tanh()
        alpha = (h * g[:, None]).softmax(dim=2)  # over the patches
        beta = (g * (alpha * h).sum(dim=2)).softmax(dim=1)  # over time
        video = (beta * (alpha * v).sum(dim=2)).sum(dim=1)
        return self.W_a(a).relu() + self.W_v(video).relu()


class _Baseline(Finetune):
    """Adam at a constant rate, keeping the epoch that is best on the validation clips."""

    first = later = Schedule(150, (), weight_decay=1e-4, lr=1e-3, optimiser=torch.optim.Adam)

    def learn(self, step: Step) -> None:
        data = step.data
        assert isinstance(data, _AveData) and data.validation
        validation = data.validation
        first = 0 if self.keeps_exemplars else step.old  # the baseline has no old clips at all
        clips = torch.where((validation.labels >= first) & (validation.labels < step.seen))[0]

        @torch.no_grad()
        def correct() -> float:
            batches = data.batches(validation, clips.split(self.config.batch_size))
            return float(sum((self(x).argmax(dim=1) == y).count_nonzero() for x, y in batches))

        fit(self, self.loss, step.batches(), self.first, score=correct)


class _ICaRL(_Baseline):
    """Replay, and binary cross-entropy against the previous network's sigmoid outputs."""

    keeps_exemplars = True

    def loss(self, x: Tensor, y: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        loss, z = Learner.loss(self, x, y, step)
        if step.old:
            target = step.previous(x).sigmoid()
            loss = loss + F.binary_cross_entropy_with_logits(z[:, : step.old], target)
        return loss, z


LEARNERS = {"finetune": _Baseline, "icarl": _ICaRL}


@dataclass
class _Clips:
    features: list[tuple[np.ndarray, np.ndarray]]  # (audio, video), as they were loaded
    labels: Tensor

    def load(
        self, batches: Sequence[Tensor], augmentation: object, flip: bool = True
    ) -> Iterator[Tensor]:
        for indices in batches:
            clips = [np.vstack(self.features[i]) for i in indices.tolist()]
            yield torch.from_numpy(np.stack(clips)).float()


@dataclass
class _AveData(Data):
    validation: Samples | None = None

    def variables(self, patches: Sequence[Patch]) -> Tensor:
        rows, width = self.average.shape
        audio = _TIMES + torch.arange(width, device="cpu") * _AUDIO_SLICES // width
        video = torch.arange(_TIMES, device="cpu").repeat_interleave((rows - 1) // _TIMES)
        bits = torch.zeros(_TIMES + _AUDIO_SLICES, dtype=torch.long, device="cpu")
        bits[list(patches)] = 2 ** torch.arange(len(patches), device="cpu")
        return bits[torch.cat([audio[None], video[:, None].expand(-1, width)])]

    def picture(self, x: Tensor) -> None:
        return None


def load(source: Ave, classes: Sequence[str], device: torch.device) -> Data:
    audio = source.load("audio")
    video = source.load("video")
    fingerprint = hashlib.sha256()
    shapes = set()

    def features(clip: str) -> tuple[np.ndarray, np.ndarray]:
        if clip not in audio or clip not in video:
            file = AVE_FILES["video" if clip in audio else "audio"]
            raise InputError(f"{file} lacks the clip {clip}")
        a = np.ravel(audio[clip])
        v = np.asarray(video[clip])
        shapes.add((a.shape, v.shape))
        if len(shapes) > 1 or v.shape[-1] != a.size or v.size % (_TIMES * a.size):
            raise InputError(
                f"the clip {clip} has features {a.shape} and {v.shape}. All need one shape, such "
                "as (768,) and (1568, 768)"
            )
        fingerprint.update(a.tobytes() + v.sum(axis=-1).tobytes())
        return a, v.reshape(-1, a.size)

    def clips(part: str) -> _Clips:
        by_class = [source.clips(part, name) for name in classes]
        labels = labels_for([len(clips) for clips in by_class])
        return _Clips([features(clip) for clips in by_class for clip in clips], labels)

    train, validation, test = clips("train"), clips("val"), clips("test")
    total = sum(np.vstack(clip).astype(np.float64) for clip in train.features)
    average = torch.from_numpy(total / len(train.features)).float().to(device)
    mean, std = torch.tensor([0.0, 1.0], device=device)
    names = [source.title(name) for name in classes]
    stamp = fingerprint.hexdigest()[:16]
    return _AveData(train, test, average, mean, std, names, stamp, validation=validation)
