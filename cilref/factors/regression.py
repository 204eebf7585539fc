"""Which factors explain a response? The statistics of Petit et al.'s supplement, by statsmodels.

Ordinary least squares, one row a run, with dummy-coded factors. Formulas only ever hold the names
y, x0, x1, …, so a column's own name is never code.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from math import comb, prod
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.formula.api import ols
from statsmodels.stats.anova import anova_lm

from cilref.config import InputError
from cilref.runs.results import for_json

ALPHA = 0.05
_MAX_LEVELS = 200


class Regression:
    """The additive model, response ~ factor + factor + …, which is checked to be estimable.

    `others` are variables outside that model, of words or of numbers, which are screened too.
    """

    def __init__(
        self,
        response: str,
        values: Sequence[float],
        factors: Mapping[str, Sequence[str]],
        others: Mapping[str, Sequence[Any]] | None = None,
    ) -> None:
        self.response = response
        self._columns: dict[str, Sequence[Any]] = {**factors, **(others or {})}
        self.levels = {name: sorted(set(column)) for name, column in factors.items()}
        self._terms = {name: f"x{i}" for i, name in enumerate(self._columns)}
        columns = {self._terms[name]: column for name, column in self._columns.items()}
        self._frame = pd.DataFrame({"y": values, **columns})
        self._check()
        self.fit = self._model(list(factors)).fit()

    def findings(self, within: Sequence[str]) -> dict[str, Any]:
        """The content of factors.json. The model is fitted again within each of these factors."""
        rows = self.diagnostics()
        return {
            "response": self.response,
            **self._fit_and_gains(),
            "screening": self.screening(),
            "candidates": self.candidates(),
            "coefficients": self.coefficients(),
            "terms": self.anova(),
            "within": {factor: self.within(factor) for factor in within},
            "diagnostics": {
                "max_leverage": rows["leverage"].max(),
                "max_cook": for_json(np.nanmax(rows["cook"])),
                "max_abs_studentised": for_json(np.nanmax(abs(rows["studentised"]))),
            },
        }

    def screening(self) -> dict[str, dict[str, Any]]:
        """Each variable alone, by falling R²."""
        fits = {name: self._model([name]).fit() for name in self._columns}
        ranked = sorted(fits.items(), key=lambda item: -item[1].rsquared)
        return {name: _quality(fit) | {"p": for_json(fit.f_pvalue)} for name, fit in ranked}

    def candidates(self) -> list[dict[str, Any]]:
        """All sums of the four best variables with p < 0.05, then their sum with each product.

        A model that cannot be estimated is left out.
        """
        best = [name for name, alone in self.screening().items() if alone["p"] < ALPHA][:4]
        sums = [names for size in range(1, len(best) + 1) for names in combinations(best, size)]
        models = {" + ".join(names): self._model(names) for names in sums}
        for a, b in combinations(best, 2):
            cells = prod(len(self.levels[name]) for name in {a, b} & self.levels.keys())
            if cells < min(len(self._frame), 1000):
                models[f"{' + '.join(best)} + {a} × {b}"] = self._model(best, (a, b))
        return [
            {"model": name, **_quality(model.fit())}
            for name, model in models.items()
            if _full_rank(model) and model.df_resid > 0
        ]

    def coefficients(self) -> list[dict[str, Any]]:
        """Each level against its factor's first."""
        names = [("intercept", "")]
        for factor, levels in self.levels.items():
            names += [(factor, level) for level in levels[1:]]
        numbers = zip(self.fit.params, self.fit.bse, self.fit.pvalues, strict=True)
        return [
            {"factor": factor, "level": level, "value": value, "se": for_json(se), "p": for_json(p)}
            for (factor, level), (value, se, p) in zip(names, numbers, strict=True)
        ]

    def anova(self) -> dict[str, dict[str, Any]]:
        """Type II sums of squares SS, with η² = SS / TSS and partial η² = SS / (SS + RSS)."""
        table = anova_lm(self.fit, typ=2)
        terms = {}
        for name in self.levels:
            ss, df, f, p = table.loc[self._terms[name], ["sum_sq", "df", "F", "PR(>F)"]]
            shares = {"eta2": ss / self.fit.centered_tss, "partial_eta2": ss / (ss + self.fit.ssr)}
            numbers = {"ss": ss, "df": df, "F": f, "p": p} | shares
            terms[name] = {key: for_json(value) for key, value in numbers.items()}
        return terms

    def gains(self, factor: str) -> list[dict[str, Any]]:
        """β_level − β_over for each pair of levels, with a t-test and Bonferroni's correction."""
        levels = self.levels[factor]
        places = [i for i, c in enumerate(self.coefficients()[1:], 1) if c["factor"] == factor]
        beta = np.zeros((len(levels), len(self.fit.params)))  # the first level's is 0
        beta[range(1, len(levels)), places] = 1
        pairs = comb(len(levels), 2)
        found = []
        for i in range(1, len(levels)):
            test = self.fit.t_test(beta[i] - beta[:i])
            numbers = map(np.ravel, (test.effect, test.sd, test.pvalue))
            for over, gain, se, p in zip(levels, *numbers, strict=False):
                tested = {"gain": gain, "se": se, "p": p, "p_bonferroni": np.minimum(p * pairs, 1)}
                tested = {key: for_json(value) for key, value in tested.items()}
                found.append({"level": levels[i], "over": over} | tested)
        return found

    def within(self, factor: str) -> dict[str, dict[str, Any]]:
        """For each level, the model on its rows, without the factors that are constant there."""
        fits = {}
        for level, rows in self._frame.groupby(self._terms[factor]):
            columns = {name: rows[self._terms[name]].tolist() for name in self.levels}
            varying = {name: column for name, column in columns.items() if len(set(column)) > 1}
            try:
                fits[level] = Regression("", rows["y"].tolist(), varying)._fit_and_gains()
            except InputError as error:
                fits[level] = {"error": str(error)}
        return fits

    def diagnostics(self) -> dict[str, np.ndarray]:
        """For each row. A row that alone fixes a coefficient has no studentised residual: NaN."""
        influence = self.fit.get_influence()
        with np.errstate(divide="ignore", invalid="ignore"):
            studentised = influence.resid_studentized_internal
            cook, _ = influence.cooks_distance
        leverage = influence.hat_matrix_diag
        alone = np.isclose(leverage, 1)
        return {
            "leverage": leverage,
            "studentised": np.where(alone, np.nan, studentised),
            "cook": np.where(alone, np.nan, cook),
        }

    def _fit_and_gains(self) -> dict[str, Any]:
        fit = self.fit
        gains = {factor: self.gains(factor) for factor in self.levels}
        sizes = {"n": int(fit.nobs), "rss": fit.ssr, "df_resid": fit.df_resid}
        return {**sizes, **_quality(fit), "gains": gains}

    def _model(self, factors: Sequence[str], product: Sequence[str] = ()) -> Any:
        terms = [self._terms[name] for name in factors]
        if product:
            terms.append(":".join(self._terms[name] for name in product))
        return ols(f"y ~ {' + '.join(terms)}", self._frame)

    def _check(self) -> None:
        if not self.levels:
            raise InputError("no factor varies")
        if self._frame["y"].nunique() < 2:
            raise InputError("the response has the same value in every row")
        names = list(self.levels)
        for i, name in enumerate(names):
            self._check_factor(name, earlier=names[:i])
        if self._model(names).df_resid < 1:
            raise InputError(f"{len(self._frame)} rows are too few for these factors' levels")

    def _check_factor(self, name: str, earlier: list[str]) -> None:
        levels = self.levels[name]
        if len(levels) == 1:
            raise InputError(f"the factor {name!r} has a single level, {levels[0]!r}")
        if len(levels) > _MAX_LEVELS:
            raise InputError(
                f"the factor {name!r} has {len(levels)} levels: the limit is {_MAX_LEVELS}"
            )
        if not _full_rank(self._model([*earlier, name])):
            twins = [other for other in earlier if not _full_rank(self._model([other, name]))]
            others = " and ".join(map(repr, twins or earlier))
            raise InputError(f"the factor {name!r} is collinear with {others}: leave one out")


def _full_rank(model: Any) -> bool:
    return bool(np.linalg.matrix_rank(model.exog) == model.exog.shape[1])


def _quality(fit: Any) -> dict[str, Any]:
    return {"r2": fit.rsquared, "adj_r2": fit.rsquared_adj, "aic": for_json(fit.aic)}
