"""The front door: holds the design and hands each question to its analysis."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import pandas as pd

from regadjust.analyses import rows
from regadjust.analyses.compare import Comparison, compare_formulas, compare_methods
from regadjust.analyses.fit import Fit, fit
from regadjust.analyses.learn import learn
from regadjust.analyses.scorecard import Rules, Scorecard, scorecard
from regadjust.analyses.screen import Screen, screen
from regadjust.analyses.segments import Segments, segments
from regadjust.data.files import read_table
from regadjust.data.tables import as_table
from regadjust.engines.base import Engine
from regadjust.engines.memory import MemoryEngine
from regadjust.engines.steps import Steps, run
from regadjust.errors import RegadjustError
from regadjust.estimation.means import Question
from regadjust.estimation.multiplicity import correction_named
from regadjust.formula.parser import parse
from regadjust.model.design import Declaration, Design, declare, without_arms
from regadjust.model.theta import Theta

T = TypeVar("T")


def _engine_for(data: Any) -> Engine:
    return MemoryEngine(as_table(read_table(data) if isinstance(data, str | os.PathLike) else data))


def _texts(option: str, values: Any) -> list[str]:
    texts = [values] if isinstance(values, str) else list(values) if isinstance(values, Iterable) else []
    if not 0 < len(texts) <= 1000 or not all(isinstance(text, str) for text in texts):
        raise RegadjustError(f"{option} must be a list of 1 to 1,000 strings.")
    return list(dict.fromkeys(texts))


def learn_theta(
    formula: str, history: Any, *, missing_outcome: str = "error", context: Mapping[str, Any] | None = None
) -> Theta:
    """Learn CUPED's slopes on data from before the experiment.

    Args:
        formula: An outcome and covariates, with no treatment: `"revenue ~ pre_revenue + country"`.
        history: Any table that `Experiment` takes.
        missing_outcome: As in `Experiment`.
        context: As in `Experiment`. The experiment must pass the same functions.
    """
    design = without_arms(
        _engine_for(history), Declaration(treatment="", missing_outcome=missing_outcome, context=context)
    )
    return run(design.engine, learn(design, parse(formula)))


class Experiment:
    """A randomised experiment: its data and its design, declared once.

    Args:
        data: A pandas, Polars or Arrow table, or the path of a file. Never modified.
        treatment: The column that names each row's arm.
        control: The control arm. By default `False`, the smallest number, or the one label that says so.
        unit: The id of what was randomised. If a unit has several rows, errors are clustered on it.
        cluster: Cluster the errors here. It holds whole units, and the arm may vary inside it.
        strata: Randomisation blocks, pairs or ramp-up phases. The effect weights them by size.
        weights: Sampling weights.
        counts: How many rows each row stands for.
        missing_outcome: What an empty outcome means: `"error"`, `"drop"` or `"zero"`.
        context: Functions and constants that formulas may name.
    """

    def __init__(
        self,
        data: Any,
        *,
        treatment: str,
        control: Any = None,
        unit: str | None = None,
        cluster: str | None = None,
        strata: str | None = None,
        weights: str | None = None,
        counts: str | None = None,
        missing_outcome: str = "error",
        context: Mapping[str, Any] | None = None,
    ) -> None:
        declared = Declaration(
            treatment=treatment,
            control=control,
            unit=unit,
            cluster=cluster,
            strata=strata,
            weights=weights,
            counts=counts,
            missing_outcome=missing_outcome,
            context=context,
        )
        self._design = declare(_engine_for(data), declared)

    @property
    def arms(self) -> tuple[Any, ...]:
        """The arms, control first."""
        return tuple(self._design.arms)

    def __repr__(self) -> str:
        return f"Experiment(treatment={self._design.treatment!r}, arms={self.arms!r})"

    def _run(self, analysis: Callable[[Design], Steps[T]]) -> T:
        return run(self._design.engine, analysis(self._design))

    def fit(
        self,
        formula: str,
        *,
        se: str | None = None,
        target: str = "population",
        alpha: float = 0.05,
        alternative: str = "two-sided",
        margin: float = 0,
        family: str | None = None,
    ) -> Fit:
        """Estimate each arm's average effect against the control.

        Args:
            formula: Such as `"revenue ~ variant * pre_revenue"`.
            se: `"classical"`, `"HC0"` to `"HC3"`, or `"CR0"` to `"CR3"`. By default HC2, or CR2 with
                clusters.
            target: `"population"` counts the covariate means as estimates; `"sample"` holds them fixed.
            alpha: One minus the confidence level.
            alternative: `"two-sided"`, `"greater"` or `"less"`.
            margin: The effect under the null hypothesis, in the outcome's units.
            family: `"binomial"` or `"poisson"`, for a logistic or log-linear working model. The effect stays
                a difference in means.
        """
        parsed, question = parse(formula), Question(se, target, alpha, alternative, margin, family)
        return self._run(lambda design: fit(design, parsed, question))

    def compare(
        self,
        formula: str | Mapping[str, str],
        *,
        se: str | None = None,
        target: str = "population",
        alpha: float = 0.05,
        alternative: str = "two-sided",
        margin: float = 0,
        family: str | None = None,
    ) -> Comparison:
        """Set unadjusted, CUPED, ANCOVA and Lin side by side, or the formulas of a dict by name.

        The options are those of `fit`.
        """
        question = Question(se, target, alpha, alternative, margin, family)
        if isinstance(formula, Mapping):
            named = {str(name): parse(text) for name, text in formula.items()}
            return self._run(lambda design: compare_formulas(design, named, question))
        parsed = parse(formula)
        return self._run(lambda design: compare_methods(design, parsed, question))

    def scorecard(
        self,
        formulas: Sequence[str],
        *,
        correction: str = "holm",
        primary: str | None = None,
        guardrails: Mapping[str, float | str] | None = None,
        better: Mapping[str, str] | None = None,
        se: str | None = None,
        target: str = "population",
        alpha: float = 0.05,
    ) -> Scorecard:
        """Fit many metrics from shared sweeps, and correct for their number.

        Args:
            formulas: One for each metric. A metric's name is its formula's left side.
            correction: `"holm"`, `"bonferroni"`, `"bh"` (Benjamini-Hochberg), `"by"` (Benjamini-Yekutieli) or
                `"none"`.
            primary: The metric that must improve for an arm to ship.
            guardrails: For each, the harm that is tolerated: a number in its units, or a lift such as `"2%"`.
            better: `"higher"` or `"lower"`, by metric. Each guardrail needs one; the primary's default is
                higher.
        """
        texts, question = _texts("formulas", formulas), Question(se, target, alpha)
        name, rules = correction_named(correction), Rules(primary, guardrails or {}, better or {})
        return self._run(lambda design: scorecard(design, texts, question, name, rules))

    def segments(
        self,
        formula: str,
        *,
        by: str,
        correction: str = "holm",
        se: str | None = None,
        target: str = "population",
        alpha: float = 0.05,
        family: str | None = None,
    ) -> Segments:
        """Fit the formula in each segment, test that the effects are equal, and reconcile them with the
        total.

        Args:
            by: A column known before treatment, or an expression such as `"I(age > 40)"`. If it is ordered,
                the trend is tested too.
            correction: As in `scorecard`.
        """
        parsed, question = parse(formula), Question(se, target, alpha, family=family)
        name = correction_named(correction)
        return self._run(lambda design: segments(design, parsed, by, question, name))

    def screen(self, formula: str, *, candidates: Sequence[str]) -> Screen:
        """Rank candidate covariates by the variance that each would remove beyond `formula`.

        Args:
            formula: The current formula.
            candidates: Terms, such as `"tenure"`, `"np.log1p(visits)"` or `"country"`.
        """
        parsed, terms = parse(formula), _texts("candidates", candidates)
        return self._run(lambda design: screen(design, parsed, terms))

    def adjusted(self, formula: str) -> pd.Series:
        """Each row's outcome less what its covariates predict. Its arm means are the adjusted means.

        The series has the table's rows and index, with NaN for rows that were left out.
        """
        parsed = parse(formula)
        return self._run(lambda design: rows.adjusted(design, parsed))

    def to_statsmodels(self, formula: str, *, se: str | None = None) -> Any:
        """The same regression as statsmodels results, for its diagnostics.

        The treatment's coefficients are the effects, with the errors of `target="sample"`.
        """
        parsed = parse(formula)
        return self._run(lambda design: rows.to_statsmodels(design, parsed, se))
