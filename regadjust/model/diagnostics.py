"""The checks that a fit's own sums can answer, so that every fit carries them."""

import numpy as np
from scipy import special

from regadjust.arrays import Array
from regadjust.display.view import p_phrase
from regadjust.model.design import Finding
from regadjust.model.sample import Sample
from regadjust.model.split import ALARM

FEW_EVENTS = 10
FEW_CLUSTERS = 5


def free_checks(sample: Sample) -> list[Finding]:
    model, findings = sample.model, []
    if sample.clustering:
        fewest = int(sample.clustering.per_arm.min())
        advice = (
            "Intervals are approximate with so few; confirm with permutation_test or "
            "bootstrap(method='wild')."
        )
        findings.append(
            Finding(
                "few clusters", fewest >= FEW_CLUSTERS, f"The smallest arm has {fewest:,} clusters.", advice
            )
        )
    if model.lost and not sample.moments_only:
        findings.append(_outcome_loss(sample))
    if model.kind == "mean" and sample.block.weight is None and sample.outcome_is_flag:
        position = sample.position[model.target]
        ones = np.rint(
            sample.by_arm(sample.moments.cell_total)[:, position]
            + sample.rows_per_arm * sample.moments.shift[position]
        )
        findings.append(rare_events(np.minimum(ones, sample.rows_per_arm - ones), sample))
    return findings


def rare_events(events: Array, sample: Sample) -> Finding:
    found = (
        f"Arm {sample.design.arms[int(events.argmin())]} has {events.min():,.0f} rows with the rarer outcome."
    )
    return Finding(
        "rare events",
        bool(events.min() >= FEW_EVENTS),
        found,
        "Collect more data, or confirm with permutation_test.",
    )


def _outcome_loss(sample: Sample) -> Finding:
    lost = np.array(sample.model.lost)
    rows = lost + sample.rows_per_arm
    rate = lost.sum() / rows.sum()
    p = float(special.chdtrc(len(rows) - 1, ((lost - rows * rate) ** 2 / (rows * rate * (1 - rate))).sum()))
    shares = ", ".join(
        f"{share:.1%} in arm {arm}" for arm, share in zip(sample.design.arms, lost / rows, strict=True)
    )
    advice = (
        "The rows that remain are not comparable. Recover the outcomes, or bound the effect with extreme "
        "values."
    )
    return Finding(
        "outcome loss", p >= ALARM, f"Outcomes are missing for {shares}; {p_phrase(p)}.", advice, p
    )
