"""A run's two ways of being measured: on its patches, and on nine regions that cover the image."""

from dataclasses import replace

import numpy as np

from cilref.commands.options import Options
from cilref.config import Config, Probing
from cilref.runs.store import Run
from cilref.splits import draw_patches

SIDE = 3  # regions along each side of the image


def are_regions(probing: Probing) -> bool:
    return any(isinstance(patch, tuple) for patch in probing.patches)


def can_switch(config: Config) -> bool:
    return config.trained_here and config.backbone != "audiovisual"


def other_options(run: Run) -> Options:
    """Those of the `train` command that measures the same probes in the other way."""
    saved = run.saved()
    plain = replace(
        saved.options,
        probes=saved.probing.probes,
        patches=None,
        variables=Options.variables,
        regions=None,
    )
    if not are_regions(saved.probing):
        return replace(plain, regions=SIDE)
    patches = _earlier_patches(run) or plain.measured_patches
    if patches == draw_patches(len(patches), plain.probe_seed):
        return replace(plain, variables=len(patches))
    return replace(plain, patches=patches)


def other_probing(run: Run) -> Probing:
    options = other_options(run)
    probing = run.saved().probing
    return replace(probing, patches=options.measured_patches, max_order=options.max_order)


def is_measured(run: Run, probing: Probing) -> bool:
    """Does the folder hold the outputs of every probe, measured in this way? It loads torch."""
    from cilref.runs.outputs import SavedOutputs

    store = SavedOutputs.of(run, probing)
    pairs = run.scored().later_pairs.values()
    return all(store.has(pair.k, pair.probes - 1, pair.t) for pair in pairs)


def _earlier_patches(run: Run) -> tuple[int, ...]:
    """The latest single cells that the run was measured on, if any."""
    setups = sorted(run.own("probes-*/setup.npz"), key=lambda file: file.stat().st_mtime)
    for file in reversed(setups):
        with np.load(file) as setup:
            if "patches" in setup:
                return tuple(setup["patches"].tolist())
    return ()
