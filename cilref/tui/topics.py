"""What each chart means, with its equation and its code, and what each learner does."""

import ast
from dataclasses import dataclass
from importlib.resources import files


@dataclass(frozen=True)
class Topic:
    title: str
    meaning: str
    equation: str
    functions: dict[str, str]  # for each file, the names of those that compute it

    def source(self) -> str:
        """Read from the installed files, since importing them would load torch."""
        parts = []
        for path, names in self.functions.items():
            text = files("cilref").joinpath(path).read_text(encoding="utf-8")
            parts += [f"# cilref/{path}\n{_definition(text, name)}" for name in names.split()]
        return "\n\n\n".join(parts)


def _definition(text: str, name: str) -> str:
    """Of a function or a class in a file's text, with its decorators."""
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
            first = min(each.lineno for each in [node, *node.decorator_list])
            return "\n".join(text.splitlines()[first - 1 : node.end_lineno])
    raise LookupError(name)


TOPICS = {
    "forgetting": Topic(
        "Forgotten and preserved interactions (Eq. 4 and 5)",
        "An interaction of order m is an effect that needs m patches together. Network k learned "
        "some for its own classes. The part that a later network t shares, in sign and in size, is "
        "preserved, and the rest is forgotten. The paper draws the mean per subset. Shares divide "
        "that by the order's strength |I_k|.\n\n"
        "┃ is what would count as preserved if the later network's signs were coin flips. ◆ "
        "appears when a second seed has been run. It is Eq. 4 between two networks of one step "
        "that were trained independently.",
        "preserve(S) = Γ · min(|I_k(S)|, |I_t(S)|),  Γ = 1 if signs agree, else 0\n"
        "forget(S)   = |I_k(S)| − preserve(S)\n"
        "chance(S)   = ½ · min(|I_k(S)|, |I_t(S)|)\n"
        "I_forget(m) = mean over t, k < t, images and |S| = m of forget(S)",
        {
            "forgetting.py": "forgotten_and_preserved preserved_by_chance mean_by_order "
            "mean_over_steps shares",
            "measuring/seeds.py": "seed_control",
        },
    ),
    "causes": Topic(
        "The three causes of a fall in accuracy",
        "Each old step is scored in three ways: among all the classes, among its own classes "
        "alone, and by a new head that is fitted on the network's features. What the second wins "
        "back was only outvoted by other classes. What the third wins back was lost by a stale "
        "head. The rest is lost from the features. This is not in the paper.",
        "fall          = accuracy when learned − accuracy now\n"
        "outvoted      = fall among all classes − fall within the step\n"
        "stale head    = fall within the step − fall with a refitted head\n"
        "lost features = fall with a refitted head",
        {"evaluation.py": "accuracy within_step_accuracy refitted_accuracy"},
    ),
    "delta_forget": Topic(
        "The difference in forgotten interactions (Eq. 6)",
        "A bar to the right of the zero line says that the model forgets less of that order than "
        "the baseline does.",
        "ΔI_forget(m) = I_forget,base(m) − I_forget,CIL(m)",
        {"forgetting.py": "delta_forget mean_over_steps"},
    ),
    "delta_learn": Topic(
        "The difference in newly learned interactions (Eq. 21 and 22)",
        "What network t uses for its new classes, and network t − 1 did not, is newly learned. A "
        "bar to the right says that the model learns more of that order than the baseline does.",
        "new(S) = |I_t(S)| − Γ · min(|I_t(S)|, |I_t−1(S)|)\n"
        "ΔI_learn(m) = I_learn,CIL(m) − I_learn,base(m)",
        {"forgetting.py": "newly_learned extended_head mean_learned delta_learn"},
    ),
    "strength": Topic(
        "The strength of each order (Figure 5)",
        "This shows how much the networks rely on each order, for the classes that they have just "
        "learned. It covers every step, so it differs from |I_k| in the other charts, which covers "
        "only the old steps. Interactions are divided by the normaliser of Appendix H.",
        "I(m) = mean over steps, images and |S| = m of |I(S)| / E|f(x) − f(x_∅)|",
        {"forgetting.py": "strength", "interactions.py": "normaliser"},
    ),
    "sparsity": Topic(
        "Sparsity (Theorem 1, Figure 8)",
        "Each image's interactions are sorted by strength. If only a few are strong, and they "
        "match the output on every masked image, then those few explain the prediction.",
        "Ω = {S : |I(S)| ≥ τ},   f(x_S) ≈ Σ_{U ⊆ S, U ∈ Ω} I(U)",
        {"interactions.py": "salient matching_error"},
    ),
    "interactions": Topic(
        "One prediction as a sum of interactions (Eq. 1 to 4)",
        "I(S) is what the patches of S add to the log-odds only when all of them are visible. "
        "Mask any patches: the interactions among the visible ones sum to the output exactly.",
        "f(x)   = log(p / (1 − p))\n"
        "I(S)   = Σ_{U ⊆ S} (−1)^(|S| − |U|) · f(x_U)\n"
        "f(x_S) = Σ_{U ⊆ S} I(U)",
        {
            "interactions.py": "log_odds harsanyi_literal harsanyi subset_sums",
            "forgetting.py": "forgotten_and_preserved",
        },
    ),
    "fm": Topic(
        "Accuracy and the forgetting measure (Eq. 11)",
        "Acc(k, i) is the accuracy on step k's classes of the network after step i. FM is the "
        "mean fall from a step's best accuracy to its last. A model that learns less seems to "
        "forget less, so read FM beside the accuracy when the classes were learned.",
        "FM = mean over k < T of  max_{k ≤ i < T} Acc(k, i) − Acc(k, T)",
        {"forgetting.py": "forgetting_measure best_and_final delta_fm"},
    ),
    "claims": Topic(
        "Verdicts on the paper's claims",
        "Each part of a claim is one number for each seed. It holds if its 95% interval lies "
        "inside the claimed range, does not hold if it lies outside, and is otherwise "
        "inconclusive. The verdict is under our reading of the paper, and its sentence says "
        "whether other readings change it. Low orders are up to 0.3n, and high ones from 0.7n.",
        "interval = mean ± t(0.975, seeds − 1) · sd / √seeds",
        {"reports/estimates.py": "interval judge", "reproduce/verdicts.py": "verdict"},
    ),
}
TOPICS["forgotten_share"] = TOPICS["forgetting"]

LEARNER_LINES = {
    "finetune": "Finetuning, the baseline, trains on the new classes alone.",
    "joint": "Joint training, the reference, trains on all the images so far.",
    "replay": "Replay mixes a few stored images of old classes in with the new.",
    "lwf": "LwF stores no image, and tries to keep the old classes' outputs.",
    "icarl": "iCaRL replays stored images, and tries to keep the old outputs.",
    "wa": "WA does as iCaRL does, then rescales the new classes' weights.",
    "der": "DER freezes old features, adds new ones, and replays a few images.",
    "memo": "MEMO does as DER does, but adds only a backbone's last stage.",
    "foster": "FOSTER adds a second backbone, then compresses the two into one.",
    "tagfex": "TagFex is DER, helped by a backbone that learns without labels.",
    "dsal": "DS-AL freezes its first features, and solves for the head exactly.",
    "bsil": "BSIL stores no image, and tilts its softmax toward old classes.",
    "dslda": "DSLDA freezes its features, and keeps each class's mean.",
    "fetril": "FeTrIL freezes its features, and makes some up for old classes.",
}
