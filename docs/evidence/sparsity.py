"""Record how sparse a network's interactions are, as the two curves that page.py draws.

    python docs/evidence/sparsity.py RUN
    python docs/evidence/sparsity.py timm/MODEL PHOTO…

A run is read on its own probes. A pretrained model is measured on each photo for the class that it
predicts, and a masked patch takes the mean colour of its training images.
"""

import json
import sys
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1]))

from cilref import extract_interactions  # noqa: E402
from cilref.experiments import devices  # noqa: E402
from cilref.interactions import matching_error, salient  # noqa: E402
from cilref.runs.outputs import SavedOutputs  # noqa: E402
from cilref.runs.store import Run  # noqa: E402

RANKS = sorted({min(round(2 ** (i / 4)), 4095) for i in range(49)})


def of_run(run: Run) -> Tensor:
    """Each probe under the network that has just learned its class. -> [probes, 2**n]."""
    results = run.scored()
    store, counts = SavedOutputs.of(run, results.probing), results.probe_counts
    return torch.cat([store.unnormalised(k, k, range(count)) for k, count in counts.items()])


def of_pretrained(name: str, photos: list[str]) -> Tensor:
    import timm

    device, found = devices.device(None), []
    model = timm.create_model(name, pretrained=True).to(device).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    for photo in photos:
        x = prepare(Image.open(photo).convert("RGB")).to(device)
        found.append(extract_interactions(model, x, int(model(x[None]).argmax())).cpu())
        print(f"Measured {len(found)} of {len(photos)} photos.", flush=True)
    return torch.stack(found)


def curves(effects: Tensor) -> dict[str, list[float]]:
    """For each image, claim 1's two numbers. For each of `RANKS`, two means over the images: the
    strength at that rank as a share of the strongest, and the matching error of those up to it."""
    strength = effects.abs()
    strength[:, 0] = 0  # I(∅) is no interaction
    ranked, subsets = strength.sort(descending=True)
    rank, kept = subsets.argsort() + 1, salient(effects)
    found = {
        "salient": kept.sum(dim=1) / (effects.shape[1] - 1),
        "matching error": matching_error(effects, kept),
        "strength": (ranked / ranked[:, :1]).mean(dim=0)[[k - 1 for k in RANKS]],
        "error": torch.stack([matching_error(effects, rank <= k).mean() for k in RANKS]),
    }
    short = {key: [float(f"{v:.4g}") for v in values.tolist()] for key, values in found.items()}
    return {"ranks": [*RANKS], **short}


if __name__ == "__main__":
    source, *photos = sys.argv[1:]
    if photos:
        name = source.removeprefix("timm/")
        effects = of_pretrained(name, photos)
    else:
        config = (run := Run(Path(source))).saved().config
        name, effects = f"{config.backbone}-{config.epochs}-epochs", of_run(run)
    (HERE / "curves").mkdir(exist_ok=True)
    (HERE / "curves" / f"{name}.json").write_text(json.dumps(curves(effects)) + "\n")
