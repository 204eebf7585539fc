"""Rebuild the recorded tables and charts of the results page. It needs no data.

    python docs/evidence/page.py [RUN…]

Each RUN folder is first recorded here, as its config.json and results.json without local paths.
"""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from matplotlib import rc_context
from matplotlib.figure import Figure

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1]))

from cilref.commands.options import Options  # noqa: E402
from cilref.config import BACKBONES, PENALTIES, Config  # noqa: E402
from cilref.forgetting import forgotten_and_preserved  # noqa: E402
from cilref.measuring import readings  # noqa: E402
from cilref.reports import causes, estimates, figures, pool_charts, seed_pools  # noqa: E402
from cilref.reports.bands import band  # noqa: E402
from cilref.reports.blocks import ACCURACIES, Report, Table  # noqa: E402
from cilref.reports.estimates import FAILS, HOLDS, OPEN  # noqa: E402
from cilref.reports.one_run import share_of_maximum  # noqa: E402
from cilref.reports.pool import Pool  # noqa: E402
from cilref.reproduce import stability, summaries, targets, verdicts  # noqa: E402
from cilref.reproduce.findings import Estimate  # noqa: E402
from cilref.reproduce.paper_claims import CLAIMS, Column  # noqa: E402
from cilref.runs.naming import folder_name, model_name, other_rulings  # noqa: E402
from cilref.runs.planning import Plan  # noqa: E402
from cilref.runs.results import Results  # noqa: E402
from cilref.runs.store import Run, find_runs  # noqa: E402
from cilref.splits import class_order, regions  # noqa: E402

PAGES = [HERE.parent / "results.md"]
TABLE_1 = targets.Request("table 1", Options(scale="small"), seeds=3)
KINDS = {  # the six models of a learner in Table 2: their penalty, ruling on BatchNorm and α
    "baseline": (None, None, 1),
    "`clean` low": (PENALTIES["low"], "clean", 1),
    "`clean` high": (PENALTIES["high"], "clean", 1),
    "`update` low": (PENALTIES["low"], "update", 1),
    "`update` high": (PENALTIES["high"], "update", 1),
    "control": (PENALTIES["high"], "update", 0),
}
PRETRAINED = "resnet18.a1_in1k", "resnet50.a1_in1k"
AUCS = {
    "now": "Wrong now, by Eq. 4",
    "next": "Wrong next, by Eq. 4",
    "next, by log-odds": "Wrong next, by log-odds",
}
EPOCHS = 2, 20, 200  # of the runs that tell depth from length of training


def record(run: Run) -> None:
    saved = run.saved()
    results = readings.completed(run, run.scored())
    config = as_built_in(saved.config)
    on_regions = results.probing.patches == regions(3)
    place = "regions" if on_regions else set_of(config)
    copy = Run(HERE / place / folder_name(config))
    in_table_1 = copy in [plan.run for plan in table_1_plans()]
    in_a_table = in_table_1 or place == "table2"
    if not (run.status() == "finished" and (in_a_table or results.salient is not None)):
        sys.exit(f"{run.folder} is not finished, or is neither measured nor one of a table's runs")
    options = replace(saved.options, data="cifar100", class_order=None)
    copy.save(replace(saved, config=config, options=options))
    copy.publish(replace(readings.with_other_way(run, results), data="cifar100"))
    file = copy.folder / "results.json"
    short = json.loads(file.read_bytes(), parse_float=lambda text: float(f"{float(text):.6g}"))
    file.write_text(json.dumps(short, separators=(",", ":")) + "\n")
    if in_table_1 and copy.status() != "finished":
        copy.log("finished")
    if place in ("demo", "regions"):
        (copy.folder / "images.json").write_text(json.dumps(what_eq4_tells(results)) + "\n")


def what_eq4_tells(results: Results) -> dict[str, list[float]]:
    """For each pair of steps, the three AUCs of docs/rules.md, where both outcomes occur."""
    found: dict[str, list[float]] = {name: [] for name in AUCS}
    rows = {pair: results.interactions(*pair) for pair in results.later_pairs}
    for (k, t), now in rows.items():
        before = torch.from_numpy(now["before"][:, 1:])
        after = torch.from_numpy(now["after"][:, 1:])
        forget, _ = forgotten_and_preserved(before, after)
        share = (forget.sum(dim=1) / before.abs().sum(dim=1)).numpy()
        known = now["right_before"]
        found["now"] += auc(share[known], ~now["right_after"][known])
        if (k, t + 1) in rows:
            still = known & now["right_after"]
            wrong_next = ~rows[k, t + 1]["right_after"][still]
            log_odds = now["after"].sum(axis=1)
            found["next"] += auc(share[still], wrong_next)
            found["next, by log-odds"] += auc(-log_odds[still], wrong_next)
    return found


def auc(scores: np.ndarray, is_wrong: np.ndarray) -> list[float]:
    """How often a wrong image scores above a right one. It is empty if one kind is missing."""
    gaps = scores[is_wrong][:, None] - scores[~is_wrong]
    return [round((1 + np.sign(gaps).mean()) / 2, 4)] if gaps.size else []


def as_built_in(config: Config) -> Config:
    """Class folders name the classes, where the download numbers them in the same order."""
    ids = tuple(map(str, class_order(100)[: len(config.classes)]))
    if not (config.classes == ids or ranks(config.classes) == ranks([*map(int, ids)])):
        sys.exit("only CIFAR-100 in the default class order is recorded")
    return replace(config, data="cifar100", classes=ids)


def ranks(values: Sequence[Any]) -> list[int]:
    return [sorted(values).index(value) for value in values]


def set_of(config: Config) -> str:
    if len(config.classes) == 100:
        return "table1"
    if len(config.steps) == 1:
        return "depth"
    if config.backbone == "resnet18":
        return "resnet18" if config.epochs else "paper"
    return {None: "recipe", 40: "long", 30: "learners", 12: "table2", 8: "demo"}[config.epochs]


@cache
def table_1_plans() -> list[Plan]:
    return targets.runs_of(TABLE_1, HERE / "table1")[0]


def table_1() -> Iterator[tuple[str, Table]]:
    """The paper's layout with its finding, and the three models behind it."""
    found = summaries.columns(table_1_plans(), TABLE_1.options)
    layout = stability.delta_fm(found, "finetune", ["resnet8"], targets.CIFAR_SPLITS)
    yield "table 1", replace(layout, title=stability.finding(found))
    yield "behind table 1", replace(stability.models(found), title="")


@cache
def six_models() -> dict[str, dict[str, Pool]]:
    """The models of each learner of Table 2 whose three seeds are all recorded, by kind."""
    runs = {run: run.scored() for run in find_runs(HERE / "table2")}
    found = {}
    for learner in ("finetune", "lwf", "memo", "der", "foster"):
        pools = {}
        for kind, settings in KINDS.items():
            own = [run for run, r in runs.items() if settings_of(r.config) == (learner, *settings)]
            if len(own) == 3:
                results = [runs[run] for run in own]
                name = model_name(results[0].config)
                pools[kind] = Pool(name, results[0].config, results[0].probing, own, results)
        if len(pools) == len(KINDS):
            found[learner] = pools
    return found


def settings_of(config: Config) -> tuple[Any, ...]:
    return config.learner, config.penalty, config.penalty and config.batchnorm, config.alpha


def questions() -> Table:
    """The three questions of docs/rules.md, by FM and by FM within a step."""
    differences = {
        "`clean`: high − low": ("`clean` high", "`clean` low"),
        "`update`: high − low": ("`update` high", "`update` low"),
        "control − baseline": ("control", "baseline"),
    }
    answers = {HOLDS: "yes", FAILS: "the reverse", OPEN: "cannot tell"}
    rows = []
    for learner, pools in six_models().items():
        for measure in ("FM", "FM within step"):
            fm = {kind: pool.number(ACCURACIES[measure]) for kind, pool in pools.items()}
            parts = [
                verdicts.Statistic("", fm[one] - fm[other]) for one, other in differences.values()
            ]
            rows.append(
                [learner, measure, *(f"{Estimate(p):.2f}: {answers[p.verdict()]}" for p in parts)]
            )
    return Table("", ["Learner", "Measure", *differences], rows)


def behind_table_2() -> Table:
    rows = [[learner, *map(behind, pools.values())] for learner, pools in six_models().items()]
    return Table("", ["Learner", *KINDS], rows)


def behind(pool: Pool) -> str:
    """Accuracy on old classes when learned and at the end, and `penalty_entropy` in brackets."""
    before = pool.number(stability.when_learned).mean()
    after = pool.number(stability.at_the_end).mean()
    met = f" ({share_of_maximum(pool.penalty_entropy)})" if pool.penalty_entropy else ""
    return f"{before:.2f}→{after:.2f}{met}"


@cache
def column(name: str) -> Column:
    """The baseline comes first."""
    found = {}
    for pool in seed_pools.pooled(find_runs(HERE / name))[0]:
        config = pool.config
        model = targets.Model(config.learner, config.penalty, bool(other_rulings(config)))
        found[model] = replace(pool, name=model_name(config) + other_rulings(config))
    return dict(sorted(found.items(), key=lambda item: (item[0] != targets.BASELINE, item[1].name)))


def models_of(claim: int) -> Column:
    """Those that the claim reads, as far as they are recorded."""
    if claim in (6, 7):
        return penalised_models(claim)
    found = column("learners" if claim in (4, 5) else "long")
    request = targets.Request("claims", Options(), claims=(claim,))
    return {model: found[model] for model in targets.claim_models(request)[claim] if model in found}


def penalised_models(claim: int) -> Column:
    found = {}
    for learner, pools in six_models().items():
        for kind, (penalty, batchnorm, alpha) in KINDS.items():
            if alpha and (claim == 7 or (learner == "finetune" and batchnorm != "update")):
                found[targets.Model(learner, penalty, batchnorm == "update")] = pools[kind]
    return found


def tables() -> Iterator[tuple[str, Table]]:
    """By the name of their place in the pages."""
    parts = {claim: CLAIMS[claim].statistics(models_of(claim)) for claim in CLAIMS}
    rows = summaries.verdicts("", parts).rows
    rows[0][1:] = sparsity(parts[1])
    headlines = Table("", ["The paper says", "Verdict", "What we found"], rows)
    yield "headlines", headlines
    yield from table_1()
    yield "questions", questions()
    yield "behind table 2", behind_table_2()
    yield "causes", why_accuracy_falls()
    yield "variables", by_variables()
    yield "photos", photos()
    yield "depth", depth()
    yield "larger", larger_networks()


def why_accuracy_falls() -> Table:
    """The three causes, beside the forgotten share of the low orders on patches and on regions."""
    rows = []
    for model, pool in column("demo").items():
        accuracies = [pool.number(read) for read in (stability.when_learned, stability.at_the_end)]
        amounts = causes.amounts(pool.causes).values()
        both = pool, column("regions")[model]
        shares = [band(each.parts("share")[0], "low") for each in both]
        rows.append([pool.name, *(float(a.mean()) for a in accuracies), *amounts, *shares])
    names = ["When learned", "At the end", "Outvoted", "Stale head", "Lost features"]
    return estimates.table("", ["Model", *names, "Eq. 4, patches", "Eq. 4, regions"], rows, "")


def by_variables() -> Table:
    """The share of the baseline's fall in log-odds that lies in I(∅), and the three AUCs."""
    rows = []
    for place, name in ("demo", "12 patches"), ("regions", "9 regions"):
        runs = [json.loads(file.read_bytes()) for file in HERE.glob(f"{place}/*/images.json")]
        aucs = [fmean(auc for run in runs for auc in run[key]) for key in AUCS]
        baseline = column(place)[targets.BASELINE]
        of_empty = baseline.number(lambda results: results.fall_of_empty).mean()
        whole = baseline.number(lambda results: results.fall).mean()
        rows.append([name, float(of_empty / whole), *aucs])
    return Table("", ["Variables", "Fall in I(∅)", *AUCS.values()], rows)


def larger_networks() -> Table:
    """Claims 1 to 3 under our reading, on single runs, which have no interval."""
    rows = []
    for place, name in ("resnet18", "ResNet-18"), ("recipe", "ResNet-32"):
        salient, error = CLAIMS[1].statistics(column(place))
        ratio = CLAIMS[2].statistics(column(place))[0]
        lead = CLAIMS[3].statistics(column(place))[0]
        rows.append([name, *(float(each.values[0]) for each in (salient, error, ratio, lead))])
    names = ["Salient share", "Matching error", "Forgotten ÷ preserved", "Low orders' lead"]
    return Table("", ["Network", *names], rows, style=".3f")


def sparsity(small: list[verdicts.Statistic]) -> list[str]:
    """Claim 1's verdict and finding, which follow the large networks."""
    shares, errors = (
        [fmean(curves()[name][key]) for name in PRETRAINED] for key in ("salient", "matching error")
    )
    said = (
        f"On ImageNet photos, {shares[0]:.0%} of a pretrained ResNet-18's interactions are "
        f"salient, and {shares[1]:.0%} of a ResNet-50's. Their matching errors are "
        f"{errors[0]:.0%} and {errors[1]:.0%}. We required each to be under 10%. The claim "
        f"{verdicts.verdict(small)} for our small ResNet-8, where {Estimate(small[0]):.1%} "
        f"are salient and the error is {Estimate(small[1]):.1%}."
    )
    return [HOLDS if max(shares + errors) < 0.1 else FAILS, said]


@cache
def curves() -> dict[str, dict[str, list[float]]]:
    """What sparsity.py has recorded, by network."""
    return {file.stem: json.loads(file.read_bytes()) for file in sorted(HERE.glob("curves/*.json"))}


def photos() -> Table:
    """Here an interval is over the photos."""
    rows = []
    for name in PRETRAINED:
        found = curves()[name]
        share, error = (100 * np.array(found[key]) for key in ("salient", "matching error"))
        of_eighth = 100 * found["error"][found["ranks"].index(512)]
        sparse = f"{int((share < 10).sum())} of {len(share)}"
        rows.append([f"`timm/{name}`", share, error, sparse, of_eighth])
    names = ["Salient, %", "Matching error, %", "Sparse photos", "Error of the top 512, %"]
    return estimates.table("", ["Model", *names], rows, "", ".1f")


def depth() -> Table:
    """The share that is salient and the accuracy, by backbone and length of training."""
    cells = {}
    for run in find_runs(HERE / "depth"):
        found = run.scored()
        share = (found.salient or 0) / (2 ** len(found.probing.patches) - 1)
        cells[found.config.backbone, found.config.epochs] = (
            f"{share:.1%} ({found.just_learned:.2f})"
        )
    rows = [[name, *(cells.get((name, epochs), "–") for epochs in EPOCHS)] for name in BACKBONES]
    rows = [row for row in rows if set(row[1:]) != {"–"}]
    return Table("", ["Backbone", *(f"{epochs} epochs" for epochs in EPOCHS)], rows)


def rebuilt(page: Path, found: dict[str, Table]) -> str:
    """Its text, with each table between its two marks."""

    def fill(mark: re.Match[str]) -> str:
        table = found[mark[1]]
        rows = [table.columns, ["---"] * len(table.columns), *table.texts()]
        lines = "".join(f"| {' | '.join(row)} |\n" for row in rows)
        below = f"\n{table.title}\n" if table.title else ""
        return f"<!-- recorded: {mark[1]} -->\n{lines}{below}<!-- end -->"

    return re.sub(
        r"<!-- recorded: (.*?) -->.*?<!-- end -->", fill, page.read_text("utf-8"), flags=re.S
    )


def draw() -> None:
    pools = {claim: [*models_of(claim).values()] for claim in (2, 4, 6)}
    sections = {
        "forgetting": pool_charts.shares(pools[2]),
        "learners": [
            *pool_charts.less_forgetting(pools[4]),
            *pool_charts.smaller_share_forgotten(pools[4]),
        ],
        "penalty": summaries.strengths_both_ways(pools[6]),
    }
    for name, blocks in sections.items():
        steps, epochs = {"forgetting": (5, 40), "learners": (5, 30), "penalty": (4, 12)}[name]
        settings = f"20 classes in {steps} steps, {epochs} epochs"
        report = Report(name, "Recorded runs", "CIFAR-100", "small", [*blocks], settings=settings)
        figures.save(report, HERE / f"{name}.png")
    draw_curves()


def draw_curves() -> None:
    """Figure 8, and the matching error against the number of interactions that are kept."""
    with rc_context(figures.STYLE):
        figure = Figure(figsize=(11, 4), layout="constrained")
        strength, error = figure.subplots(1, 2)
        for name, found in curves().items():
            label = f"{name}, on photos" if name in PRETRAINED else name.replace("-", ", ", 1)
            strength.plot(found["ranks"], found["strength"], label=label.replace("-", " "))
            error.plot(found["ranks"], found["error"])
        strength.axhline(0.05, color="black", linestyle=":", label="our limits")
        error.axhline(0.1, color="black", linestyle=":")
        strength.set(title="Interactions, strongest first", xlabel="rank")
        strength.set(ylabel="|I(S)| ÷ the image's strongest", ylim=(0, 1))
        error.set(title="How well the strongest match the output", xscale="log", ylim=0)
        error.set(xlabel="interactions kept", ylabel="matching error")
        error.xaxis.set_major_formatter("{x:g}")
        figure.legend(loc="outside lower center", ncols=4)
        figure.savefig(HERE / "sparsity.png", dpi=110)


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        record(Run(Path(folder)))
    found = dict(tables())
    for page in PAGES:
        page.write_text(rebuilt(page, found), "utf-8")
    draw()
