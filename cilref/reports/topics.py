"""What each chart means, its equation, and the functions that compute it."""

import ast
from dataclasses import dataclass
from importlib.resources import files

from cilref.reports.report import SEED_CONTROL


@dataclass(frozen=True)
class Topic:
    title: str
    meaning: str
    equation: str
    functions: dict[str, str]  # for each file, their names

    def source(self) -> str:
        """Read from the installed files, since importing them would load torch."""
        parts = []
        for path, names in self.functions.items():
            text = files("cilref").joinpath(path).read_text(encoding="utf-8")
            nodes = {getattr(node, "name", None): node for node in ast.parse(text).body}
            for node in (nodes[name] for name in names.split()):
                first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
                lines = text.splitlines()[first - 1 : node.end_lineno]
                parts.append("\n".join([f"# cilref/{path}", *lines]))
        return "\n\n\n".join(parts)


TOPICS = {
    "forgetting": Topic(
        "Forgotten and preserved interactions (Eq. 4 and 5)",
        "An interaction of order m is an effect that needs m patches together. Of those that "
        "network k used for its own classes, a later network t preserves the part that it shares, "
        "in sign and in size. The rest is forgotten. Order m has C(n, m) subsets, so the mean per "
        "subset and the total look very different. ○ is the chance level: what would count as "
        "preserved if the later network's signs were coin flips. "
        f"{SEED_CONTROL} A run's or a figure's chart draws it as ◆, given a second seed.",
        "preserve(S) = Γ · min(|I_k(S)|, |I_t(S)|),  Γ = 1 if signs agree, else 0\n"
        "forget(S)   = |I_k(S)| − preserve(S)\n"
        "chance(S)   = ½ · min(|I_k(S)|, |I_t(S)|)\n"
        "I_forget(m) = mean over t, k < t, images and |S| = m of forget(S)",
        {
            "forgetting.py": "forgotten_and_preserved preserved_by_chance mean_by_order "
            "mean_over_steps totals shares",
            "runs/noise.py": "seed_control",
        },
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
        "How much each network relies on interactions of each order, for the classes that it has "
        "just learned. Interactions are divided by the normaliser of Appendix H.",
        "I(m) = mean over steps, images and |S| = m of |I(S)| / E|f(x) − f(x_∅)|",
        {"forgetting.py": "strength", "interactions.py": "normaliser"},
    ),
    "sparsity": Topic(
        "Sparsity (Theorem 1, Figure 8)",
        "Each image's interactions, sorted by strength. If a few are salient and they match the "
        "output on every masked image, then those few explain the prediction.",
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
        "Row k is the accuracy on step k's classes, and column i is the network after step i. FM "
        "is the mean fall from a row's best accuracy to its last. A model that learns less seems "
        "to forget less, so read FM beside the just-learned accuracy. Within a step, a network "
        "chooses only among that step's classes.",
        "FM = mean over k < T of  max_{k ≤ i < T} Acc(k, i) − Acc(k, T)",
        {"forgetting.py": "forgetting_measure best_and_final delta_fm"},
    ),
    "claims": Topic(
        "Verdicts on the paper's claims",
        "Each part of a claim is one number for each seed. It holds if its 95% interval lies "
        "inside the claimed range, does not hold if it lies outside, and is otherwise "
        "inconclusive. A verdict stands only if every reading of the paper gives it. Low orders "
        "are those up to 0.3n, and high ones those from 0.7n.",
        "interval = mean ± t(0.975, seeds − 1) · sd / √seeds",
        {"runs/noise.py": "interval", "reproduce/rules.py": "Part verdict deciding"},
    ),
    "loss": Topic(
        "The training loss (Eq. 9 and 10)",
        "The mean loss of each epoch. It jumps when new classes arrive. Under the penalty it "
        "includes minus the entropy of Eq. 9, and so can be negative.",
        "L = L_classification − α · L_inter(m₁, m₂)",
        {"penalty.py": "penalised_loss interaction_loss", "training.py": "fit"},
    ),
}
