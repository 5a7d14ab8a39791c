"""Whatever a formula, theta file or analysis file holds, the answer is a result or a refusal."""

import contextlib
import copy
import json
import os
import random
import tomllib
from pathlib import Path

from helpers import trial

import regadjust as ra
from regadjust.commands.cli import main

DRAWS = int(os.environ.get("REGADJUST_FUZZ_DRAWS", "300"))
FILES = Path(__file__).parent / "files"
DATA = trial(n=80).assign(gappy=lambda d: d.x.mask(d.k < 6), flag=lambda d: d.k > 20)
ATOMS = [
    *(
        "x",
        "z",
        "k",
        "g",
        "gappy",
        "flag",
        "t",
        "y",
        "`x`",
        "nothing",
        "np.pi",
        "np.nan",
        "np.inf",
        "None",
        "True",
    ),
    *(
        "0",
        "1",
        "2",
        "-1",
        "0.5",
        "0.99",
        "1e308",
        "10**30",
        "1j",
        "'north'",
        "''",
        "b'x'",
        "[1, 2]",
        "[]",
        "...",
    ),
]
FUNCTIONS = [
    *(
        "I",
        "C",
        "Q",
        "center",
        "scale",
        "standardize",
        "poly",
        "bs",
        "cr",
        "cc",
        "winsorize",
        "cuped",
        "offset",
    ),
    *(
        "ratio",
        "quantile",
        "Treatment",
        "np.log",
        "np.where",
        "np.clip",
        "np.power",
        "np.mean",
        "np.std",
        "exp",
    ),
]
OPTIONS = [
    "theta",
    "folds",
    "df",
    "degree",
    "knots",
    "levels",
    "ddof",
    "center",
    "scale",
    "lower",
    "q",
    "raw",
]
OPERATORS = ["+", "-", "*", "/", ":", "**", "//", "%", "|", "&", "==", "<", "in", "and", "^", "@"]
VALUES = [
    0,
    -1,
    1,
    2.5,
    1e300,
    10**18,
    True,
    "",
    "x",
    "y ~ t",
    "5%",
    "\0",
    [],
    [1],
    ["x"],
    [[]],
    {},
    {"x": 1},
    {"y": []},
]


def expression(rng, depth):
    kind = rng.random()
    if depth == 0 or kind < 0.35:
        return rng.choice(ATOMS[:6] if rng.random() < 0.5 else ATOMS)
    if kind < 0.55:
        return f"({expression(rng, depth - 1)} {rng.choice(OPERATORS)} {expression(rng, depth - 1)})"
    arguments = [expression(rng, depth - 1) for _ in range(rng.choice([0, 1, 1, 1, 1, 2, 2, 3]))]
    arguments += [f"{rng.choice(OPTIONS)}={expression(rng, depth - 1)}"] * (rng.random() < 0.35)
    return f"{rng.choice(FUNCTIONS)}({', '.join(arguments)})"


def garbled(rng, text):
    at = rng.randrange(len(text))
    return text[:at] + rng.choice(["", *"()[]{}`'\"~|,=.\\#\n\0é\ud800"]) + text[at + rng.randrange(3) :]


def test_formulas():
    rng, experiment, fitted = random.Random(0), ra.Experiment(DATA, treatment="t"), 0
    for _ in range(5 * DRAWS):
        left = "y" if rng.random() < 0.8 else expression(rng, 2)
        formula = f"{left} ~ t {rng.choice('+++*|')} {expression(rng, rng.randrange(1, 4))}"
        formula = garbled(rng, formula) if rng.random() < 0.2 else formula
        with contextlib.suppress(ra.RegadjustError):
            try:
                fitted += bool(str(experiment.fit(formula)))
            except Exception as error:
                error.add_note(repr(formula))
                raise
    assert fitted > DRAWS / 3


def mutated(rng, content):
    """A copy with one value replaced or removed, or one added."""
    content = parent = copy.deepcopy(content)
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.85):
            break
        parent = parent[key]
    if (kind := rng.random()) < 0.1:
        del parent[key]
    elif kind < 0.45 and isinstance(parent, dict):
        parent[rng.choice(KEYS)] = rng.choice(VALUES)
    else:
        parent[key] = rng.choice(VALUES)
    return content


KEYS = [
    *("se", "alpha", "margin", "family", "target", "correction", "seed", "method", "time", "unit", "strata"),
    *(
        "control",
        "counts",
        "missing_outcome",
        "lift",
        "arms",
        "split",
        "sequential",
        "looks",
        "encoding",
        "sheet",
    ),
    *("__array__", "__pairs__", "floor", "block_length", "daily_traffic", "metrics"),
]


def test_theta_files(tmp_path):
    rng, path, fitted = random.Random(0), tmp_path / "theta.json", 0
    terms = "scale(x), winsorize(z, 0.9), g, bs(k, df=4), poly(w, 2)"
    sound = json.loads(
        ra.learn_theta(f"y ~ {terms.replace('), ', ') + ').replace('g, ', 'g + ')}", DATA).to_json()
    )
    for _ in range(DRAWS):
        text = json.dumps(mutated(rng, sound))
        path.write_text(garbled(rng, text) if rng.random() < 0.2 else text, errors="replace")
        with contextlib.suppress(ra.RegadjustError):
            saved = ra.Theta.load(path)
            experiment = ra.Experiment(DATA, treatment="t", context={"saved": saved})
            fitted += bool(f"{saved}{experiment.fit(f'y ~ t + cuped({terms}, theta=saved)')}")
    assert fitted > DRAWS / 20


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)


def test_analysis_files(tmp_path, capsys):
    rng, path = random.Random(0), tmp_path / "study" / "analysis.toml"
    path.parent.mkdir()
    DATA.to_csv(tmp_path / "data.csv", index=False)
    ra.learn_theta("y ~ x", DATA).save(path.parent / "old.json")
    sound = tomllib.loads((FILES / "analysis_v1.toml").read_text())
    analyses = [
        *sound.pop("analysis"),
        {"kind": "fit", "formula": "y ~ t"},
        {"kind": "segments", "formula": "y ~ t", "by": "g"},
        {"kind": "screen", "formula": "y ~ t", "candidates": ["x"]},
        {"kind": "monitor", "formula": "y ~ t", "time": "region", "planned_n": 80, "every": 2},
        {"kind": "permutation_test", "formula": "y ~ t", "draws": 19},
        {"kind": "plan", "baseline": 0.1, "lift": 0.1, "power": 0.8},
    ]
    sound["report"], statuses = "report.md", set()
    for _ in range(DRAWS):
        content = sound | {"analysis": [rng.choice(analyses)]}
        content = (
            mutated(rng, content)
            if rng.random() < 0.5
            else sound | mutated(rng, {"analysis": content["analysis"]})
        )
        text = "\n".join(f"{key} = {toml(value)}" for key, value in content.items())
        path.write_text(garbled(rng, text) if rng.random() < 0.1 else text, errors="replace")
        try:
            statuses.add(main(["run", str(path)]))
        except Exception as error:
            error.add_note(text)
            raise
    assert statuses == {0, 1}


def test_shared_parts_of_a_deep_expression_are_not_walked_again():
    deep = "gappy" + " % 7" * 35  # each % reads its left side twice
    fit = ra.Experiment(DATA, treatment="t").compare(
        {"a": f"y ~ t + I({deep})", "b": f"y ~ t + I({deep}) + z"}
    )
    assert fit.effects.std_error.notna().all()
