"""One row for each look at a running experiment, with intervals that allow for the looking."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from regadjust.analyses.effects import effect_cells, effect_header, refused_rows
from regadjust.analyses.fit import Fit, fit, fit_sample
from regadjust.display.charts import Chart, Mark
from regadjust.display.result import Result, Row, frame
from regadjust.display.view import Table, View, number
from regadjust.engines.expr import apply, both
from regadjust.engines.steps import Steps, attempt, together
from regadjust.errors import BadData, RegadjustError
from regadjust.estimation.means import Question
from regadjust.estimation.sequential import METHODS, AlwaysValid, Spending, mixture_size, spending_bounds
from regadjust.formula.parser import Formula
from regadjust.model.binding import Folds, Model
from regadjust.model.design import Design, arm_sums
from regadjust.model.grouping import count_units
from regadjust.model.sample import Sample, prepare
from regadjust.model.timeline import Timeline, timeline

REFITTED_ROWS = 30_000  # a look up to this size is fitted on its rows
_FEWEST_IN_ARM = 1_000


@dataclass(frozen=True, repr=False)
class Monitor(Result):
    """The result of `Experiment.monitor`.

    Attributes:
        time: The column that orders the rows.
        method: The sequential method.
        planned_n: The planned number of units, over all arms.
        notes: Those of the latest look, and the reason for any look that was refused.
    """

    time: str
    method: str
    planned_n: float
    notes: tuple[str, ...]
    _latest: Fit
    _rows: tuple[Row, ...]

    @property
    def effects(self) -> pd.DataFrame:
        """The usual columns after `look` (from 1), `time` and `n`; then `bound`, the critical value, and
        `stop`.
        """
        return frame(self._rows)

    def records(self) -> dict[str, Sequence[Row]]:
        return {"effects": self._rows}

    def charts(self) -> list[Chart]:
        latest, marks = self._latest, []
        # Early intervals are huge, so the scale is set by the later half of the looks.
        later = [row for row in self._rows[len(self._rows) // 2 :] if row["std_error"] > 0]
        ends = [0, *(row["estimate"] + side * 7 * row["std_error"] for row in later for side in (-1, 1))]
        ends += [row["estimate"] for row in self._rows if row["std_error"] > 0]
        margin = (max(ends) - min(ends)) / 12 or 1
        low, high = min(ends) - margin, max(ends) + margin
        for series, arm in enumerate(latest.arms[1:], 1):
            rows = [row for row in self._rows if row["arm"] == arm]
            x, y = range(len(rows)), [row["estimate"] for row in rows]
            bottom, top = (
                [min(max(row[side], low), high) for row in rows] for side in ("conf_low", "conf_high")
            )
            marks += [
                Mark("band", x, y, series, "", bottom, top),
                Mark("line", x, y, series),
                Mark("points", x, y, series, f"arm {arm}"),
            ]
        caption = "The band is the sequential interval. The test may stop once it leaves out zero."
        ticks = [str(row["time"]) for row in rows]
        return [
            Chart(
                "The effect, look by look",
                "data up to",
                marks,
                f"effect on {latest.metric}",
                ticks=ticks,
                y_rule=0,
                y_range=(low, high),
                caption=caption,
            )
        ]

    def view(self) -> View:
        latest, question = self._latest, self._latest._question
        cells = [
            [
                str(row["time"]),
                str(row["arm"]),
                "stop" if row["stop"] else "",
                number(row["n"], 100),
                *effect_cells(row),
            ]
            for row in self._rows
        ]
        sentences = []
        for arm in latest.arms[1:]:
            own = [row for row in self._rows if row["arm"] == arm and not math.isnan(row["estimate"])]
            row = next((row for row in own if row["stop"]), own[-1])
            state = (
                "the test may stop"
                if row["stop"]
                else "keep going"
                if row["n"] < self.planned_n
                else "the planned size is reached"
            )
            sentences.append(
                f"At {self.time} {row['time']}, with {row['n']:,} units, {state}. "
                f"{latest.sentence(row, question, 'sequential interval')}"
            )
        findings = (
            ["An estimate at an early stop tends to overstate the effect; its interval remains valid."]
            if any(row["stop"] for row in self._rows)
            else []
        )
        method = (
            "Looks",
            f"{METHODS[self.method]}, planned for {self.planned_n:,.0f} units; each arm has its own alpha",
        )
        table = Table(["up to", "arm", "", "units", *effect_header(question)], cells, 3)
        return View(
            f"{latest.formula}, over time",
            " ".join(sentences),
            [table],
            findings,
            [*latest._facts, method],
            self.notes,
        )


def monitor(
    design: Design,
    formula: Formula,
    question: Question,
    time: str,
    every: float | None,
    planned_n: float,
    method: str,
) -> Steps[Monitor]:
    name = design.engine.require(time, "time=")
    looks = timeline(design.engine, name, every)
    if design.engine.distinct(looks.look.args[0]).missing or design.engine.kind(name) not in (
        "number",
        "time",
    ):
        untimed = (yield from arm_sums(design.block([apply("lt", looks.look, 0)], design.where)))[0].sum()
        if untimed:
            raise RegadjustError(
                f"time={name!r} is missing in {untimed:,.0f} rows. Fill it in or drop those rows."
            )
    parts = [
        replace(design, where=both(design.where, apply("le", looks.look, look)))
        for look in range(len(looks.labels))
    ]
    running = yield from _running_samples(design, formula, question, looks)

    def from_moments(sample: Sample) -> Steps[Fit]:
        return (yield from fit_sample(sample, question))[0]

    fits = yield from together(
        attempt(from_moments(running[look]) if look in running else fit(part, formula, question))
        for look, part in enumerate(parts)
    )
    fitted = {look: one for look, one in enumerate(fits) if isinstance(one, Fit)}
    if not fitted or isinstance(fits[-1], BadData):
        raise fits[-1]  # type: ignore[misc]
    sizes = {
        look: int(count_units(design, parts[look].where, np.array(one._rows)).sum())
        for look, one in fitted.items()
    }
    if method == "always-valid":
        g = mixture_size(planned_n, question.alpha)
        bounds: list[Question] = [
            AlwaysValid(question.se, question.target, question.alpha, r=g / (g + n)) for n in sizes.values()
        ]
    else:
        found = spending_bounds(method, [n / planned_n for n in sizes.values()], question.alpha)
        bounds = [Spending(question.se, question.target, question.alpha, z=z) for z in found]

    rows: list[dict[str, Any]] = []
    bound_at = dict(zip(fitted, bounds, strict=True))
    for look, label in enumerate(looks.labels):
        bound = bound_at.get(look)
        for row in (
            replace(fitted[look], _question=bound).effect_rows() if bound else refused_rows(design.arms)
        ):
            critical = bound.critical(row["df"]) if bound else math.nan
            rows.append(
                {
                    "look": look + 1,
                    "time": label,
                    "n": sizes.get(look, math.nan),
                    **row,
                    "bound": critical,
                    "stop": row["p_value"] < question.alpha,
                }
            )
    latest = fitted[max(fitted)]
    notes = [
        *latest.notes,
        *(
            f"{label}: Refused. {one}"
            for label, one in zip(looks.labels, fits, strict=True)
            if not isinstance(one, Fit)
        ),
    ]
    if any(isinstance(bound, Spending) and math.isinf(bound.z) for bound in bounds):
        notes.append(
            "A look that adds no units, or follows the one that reached planned_n, has no alpha to spend "
            "and so no bound."
        )
    return Monitor(name, method, planned_n, tuple(notes), latest, tuple(rows))


def _running_samples(
    design: Design, formula: Formula, question: Question, looks: Timeline
) -> Steps[dict[int, Sample]]:
    """The large looks of independent rows, from one sweep by look and arm. The others are refitted."""
    rows = design.engine.distinct(looks.look.args[0]).counts.sum()
    grouped = design.cluster or design.weight or design.strata or formula.absorbed or question.family
    if grouped or (rows <= REFITTED_ROWS and design.count is None) or formula.outcome.function == "quantile":
        return {}
    sample = yield from attempt(
        prepare(design, formula, question.se, split=Folds(looks.look, len(looks.labels)))
    )
    if isinstance(sample, RegadjustError) or sample.clustering or _looks_ahead(sample.model):
        return {}
    arms, samples = len(design.arms), {}
    for look, moments in enumerate(sample.moments.running(arms)):
        if moments.n > REFITTED_ROWS and moments.count.min() >= _FEWEST_IN_ARM:
            where = both(sample.block.where, apply("le", looks.look, look))
            block = sample.block._replace(cell=design.arm, cells=arms, where=where)
            samples[look] = replace(
                sample,
                model=replace(sample.model, where=where),
                block=block,
                moments=moments,
                moments_only=True,
            )
    return samples


def _looks_ahead(model: Model) -> bool:
    """Whether the model has learnt from all rows something that would change an early look's estimate."""
    columns = [*model.outcomes.values(), *(covariate.expr for covariate in model.covariates)]
    gaps = [covariate for covariate in model.covariates if covariate.kind == "missing"]
    fill_matters = (
        any(c.role == "offset" or (c.role == "cuped" and isinstance(model.theta, tuple)) for c in gaps)
        or model.theta_is_saved
    )
    return bool(
        model.folds
        or fill_matters
        or (gaps and any(len(term) > 1 for term in model.formula.terms))
        or any(not key.startswith("fill of ") for key in model.state)
        or any(part.op == "stored" for expr in columns for part in expr.walk())
    )
