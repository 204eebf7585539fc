"""Many runs, with progress. Under torchrun, each worker takes the next run whose lock is free."""

import os
from collections.abc import Sequence

from rich.console import Console

from cilref.commands.meter import Meter, work_left
from cilref.config import RunError
from cilref.runs import estimates, experiment, setup
from cilref.runs.naming import title
from cilref.runs.origin import Origin
from cilref.runs.planning import Plan
from cilref.runs.store import Busy


def is_first_worker() -> bool:
    return os.environ.get("RANK", "0") == "0"


def run_all(plans: Sequence[Plan], console: Console, alone: bool = False) -> None:
    """Run what is missing. In a grid, a run that diverges is marked and the others go on."""
    device = setup.device(plans[0].options.device, int(os.environ.get("LOCAL_RANK", 0)))
    for plan in plans:
        setup.check(plan, device)
        estimates.check_batch(plan, device)
    console.print(f"Loading {plans[0].config.data}…")
    for plan in plans:
        plan.run.check(plan.config, setup.data(plan, device).fingerprint)

    with Meter(plans, map(work_left, plans), console) as meter:
        pending = list(plans)
        for patience in [2] if alone else [0.2, -1]:  # take the free runs, then wait for the rest
            for plan in list(pending):
                meter.begin(plan, pending[pending.index(plan) :])  # others have those before it
                try:
                    experiment.complete(
                        Origin(plan), setup.data(plan, device), meter.listen, patience
                    )
                except Busy:
                    if alone:
                        raise
                    console.print(f"{title(plan.config)}: another process has it")
                    continue
                except RunError as error:
                    if alone:
                        raise
                    console.print(f"{title(plan.config)}: failed: {error}", style="red")
                pending.remove(plan)
