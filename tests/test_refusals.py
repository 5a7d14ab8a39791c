"""Bad input gets an error that names the cause, and untidy input the tidy input's numbers."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, first, trial

import regadjust as ra

DATA = trial()


def fit(formula="y ~ t + x", data=DATA, options=None, **design):
    return ra.Experiment(data, **{"treatment": "t", **design}).fit(formula, **options or {})


def spoil(column, value, rows=(5,)):
    values = DATA[column].astype(object if isinstance(value, str) else float)
    values[list(rows)] = value
    return DATA.assign(**{column: values})


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ t + regoin", "no column 'regoin'.*Did you mean 'region'"),
        ("y ~ tt + x", "no column 'tt'"),
        ("y ~ x", "needs the treatment"),
        ("y ~ t:x", "needs the treatment"),
        ("y t", "one ~"),
        ("y ~ t + (x", "cannot be read"),
        ("y ~ t + .", "Name each covariate|cannot be read"),
        ("y / z ~ t", r"ratio\(y, z\)"),
        ("y - x ~ t", r"offset\(x\)"),
        ("y ~ t + x^2", r"I\(x\*\*2\)"),
        ("y ~ t + x**2", r"I\(x\*\*2\)"),
        ("y ~ t + I(x^2)", "not a power"),
        ("y ~ t + 2:x", "not a term"),
        ("y ~ t + I(t * x)", "computed from the treatment"),
        ("y ~ t + y", "both the outcome and a covariate"),
        ("y ~ t + I(2 * y)", "determine 'y' exactly"),
        ("y ~ C(t, Treatment(1))", "control=1"),
        ("y ~ t * cuped(x)", "interaction"),
        ("y ~ t + cuped(x) + cuped(z)", "one cuped"),
        ("y ~ t + cuped(x + z)", "commas"),
        ("y ~ t + cuped(x, z, theta=0.5)", "each of its 2 columns"),
        ("y ~ t + cuped(x, thetta=0.5)", "wrong arguments"),
        ("y ~ t + I(cuped(x))", "whole term"),
        ("y ~ t + offset(g)", "needs numbers"),
        ("y ~ t + np.log(x - 5)", "undefined"),
        ("np.log(k) ~ t", "infinite"),
        ("g ~ t", "should hold numbers but has text: 'south'|'north'|'west'"),
        ("y ~ t + I(g == 'east')", "never has 'east'"),
        ("y ~ t + C(g, levels=['north'])", "leaves out 'south', 'west'"),
        ("y ~ t + np.lgo(x)", "Did you mean 'np.log'"),
        ("y ~ t + np.log(x, 2)", "wrong arguments"),
        ("y ~ t + I(3)", "reads no column"),
    ],
)
def test_bad_formula(formula, message):
    with pytest.raises(ra.RegadjustError, match=message):
        fit(formula)


@pytest.mark.parametrize(
    "term",
    [
        "__import__('pathlib').Path({mark}).touch()",
        "open({mark}, 'w')",
        "np.save({mark}, x)",
        "x.to_csv({mark})",
        "I(x.__class__)",
        "I([open({mark}, 'w') for _ in x])",
        "I((lambda: open({mark}, 'w'))())",
        "Q(open({mark}, 'w'))",
        "C(g, open({mark}, 'w'))",
        "poly(x, _state=1)",
        "I(x[0])",
        "DATA",
    ],
)
def test_a_formula_cannot_reach_code(term, tmp_path):
    with pytest.raises(ra.RegadjustError):
        fit("y ~ t + " + term.format(mark=repr(str(tmp_path / "mark"))))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("x + " * 6000 + "x", "limit is 20,000"),
        ("*".join(f"x{i}" for i in range(40)), "over 1,000 terms"),
        ("(x + z + k) ** 50", "over 1,000 terms"),
        ("(" * 30 + "x" + ")" * 30, "nests"),
        ("I(" + "-" * 500 + "x)", "nests|cannot be read"),
        ("I(x * 9 ** 9 ** 9)", "exponent"),
        ("poly(x, 10 ** 9)", "degree"),
        ("bs(x, df=10 ** 9)", "df"),
        ("C(x) * C(k)", "limit is 1,000"),
    ],
)
def test_limits(terms, message):
    with pytest.raises(ra.RegadjustError, match=message):
        fit(f"y ~ t + {terms}")


def test_a_long_formula_within_the_limit():
    rng = np.random.default_rng(0)
    data = (
        pd.DataFrame(rng.normal(size=(1500, 700)))
        .add_prefix("x")
        .assign(t=np.arange(1500) % 2, y=rng.normal(size=1500))
    )
    want = np.linalg.lstsq(np.c_[data.iloc[:, :-1], np.ones(1500)], data.y)[0][-2]
    assert first(fit("y ~ " + " + ".join(data.columns[:-1]), data)).estimate == pytest.approx(want)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": spoil("x", np.inf)}, "'x' has values that are infinite"),
        ({"data": spoil("y", -np.inf)}, "'y' has values that are infinite"),
        ({"data": spoil("y", np.nan)}, "missing in 1 rows.*missing_outcome='zero'"),
        ({"data": spoil("y", "oops")}, "'y' should hold numbers but has text: 'oops'"),
        ({"data": spoil("x", "unknown", (1, 2))}, "'x' should hold numbers but has text: 'unknown'"),
        ({"data": DATA.assign(x=DATA.k.astype(str))}, r"I\(x\) for numbers or C\(x\)"),
        ({"data": DATA.assign(y=3.3)}, "does not vary"),
        ({"data": DATA.assign(x=DATA.t * 3 + 1)}, "not identified.*'x'"),
        ({"data": DATA.assign(t=1)}, "one arm"),
        ({"data": DATA.iloc[:0]}, "no rows"),
        ({"data": spoil("t", 2)}, "Arm 2 has one row"),
        ({"data": DATA.assign(t=DATA.g)}, "not clear which arm.*'north', 'south', 'west'"),
        ({"data": pd.concat([DATA, DATA.x], axis=1)}, "2 columns named 'x'"),
        ({"data": [1, 2]}, "not a table"),
        ({"data": "nowhere.csv"}, "no file"),
        ({"treatment": "x"}, "limit is 50 arms"),
        ({"control": 7}, "Its arms are 0, 1"),
        ({"unit": "shop"}, "is in two arms"),
        ({"unit": "shpo"}, "Did you mean 'shop'"),
        ({"data": spoil("shop", np.nan), "cluster": "shop"}, "missing in 1 rows"),
        ({"data": DATA.assign(t=DATA.shop == 0), "unit": "shop"}, "one cluster of 'shop'"),
        ({"data": DATA.assign(t=DATA.shop_t), "unit": "shop", "cluster": "k"}, "in two clusters"),
        (
            {"data": DATA.assign(t=DATA.shop_t), "unit": "shop", "formula": "y ~ t + C(shop)"},
            "not identified",
        ),
        ({"cluster": "shop", "options": {"se": "HC2"}}, "groups them by 'shop'"),
        ({"options": {"se": "CR2"}}, "needs clusters"),
        ({"options": {"se": "robust"}}, "Choose from"),
        ({"options": {"alpha": 95}}, "alpha"),
        ({"options": {"alternative": "up"}}, "alternative"),
        ({"missing_outcome": "skip"}, "missing_outcome"),
    ],
)
def test_bad_data_or_design(arguments, message):
    with pytest.raises(ra.RegadjustError, match=message):
        fit(**arguments)


def test_a_slope_through_two_points_has_no_error():
    data = pd.concat([DATA[DATA.t == 0], DATA[DATA.t == 1].head(2)])
    with pytest.raises(ra.RegadjustError, match="fits exactly"):
        fit("y ~ t * x", data)


@pytest.mark.parametrize(
    ("arms", "control"),
    [
        ((True, False), False),
        ((2, -1), -1),
        (("new", " CTRL"), "CTRL"),
        (("B", "a"), "a"),
        (("aaa", "holdout"), "holdout"),
        (("10", "9"), "9"),
    ],
)
def test_default_control(arms, control):
    assert ra.Experiment(DATA.assign(t=DATA.t.map(dict(enumerate(arms)))), treatment="t").arms[0] == control


def test_labels_that_differ_in_case_or_spaces_are_one():
    t = DATA.t.map({0: "control", 1: "new"})
    untidy = fit(
        "y ~ t + g",
        DATA.assign(
            t=t.mask(DATA.k < 5, t.str.upper() + " "), g=DATA.g.mask(DATA.k > 30, DATA.g.str.title())
        ),
    )
    assert_same(untidy, fit("y ~ t + g"))
    assert untidy.arms == ("control", "new")
    assert len(untidy.notes) == 2


def test_missing_outcomes_and_arms():
    rows = range(0, 240, 7)
    for formula in ("y ~ t * bs(x, df=4)", "np.log1p(y) ~ t + cuped(x)"):
        assert_same(
            fit(formula, spoil("y", np.nan, rows), missing_outcome="drop"), fit(formula, DATA.drop(rows))
        )
        assert_same(
            fit(formula, spoil("y", np.nan, rows), missing_outcome="zero"), fit(formula, spoil("y", 0, rows))
        )
        assert_same(fit(formula, spoil("t", np.nan, rows)), fit(formula, DATA.drop(rows)))
    assert "35 rows with no arm" in fit(data=spoil("t", np.nan, rows)).notes[0]


def test_redundant_covariates_are_dropped_and_named():
    data = DATA.assign(both=DATA.x + DATA.z + 1e6, flat=0.1)
    for terms in ("t + x + z", "t * (x + z)", "t + cuped(x, z)"):
        longer = fit(
            "y ~ " + terms.replace("z", "z, both, flat" if "," in terms else "z + both + flat"), data
        )
        assert_same(longer, fit(f"y ~ {terms}"))
        assert longer.notes == ("Dropped as constant or made up of other covariates: 'both', 'flat'.",)


def test_context_gives_functions_and_constants():
    context = {"ranked": lambda x: x.rank(), "cut": 5, "slope": 0.4}
    got = fit("y ~ t + ranked(z) + I(x > cut) + cuped(k, theta=slope)", context=context)
    assert_same(got, fit("y ~ t + r + I(x > 5) + cuped(k, theta=0.4)", DATA.assign(r=DATA.z.rank())))


def test_narrow_integers_do_not_wrap():
    assert_same(
        fit("y ~ t + I(k * k * k) + k:shop", DATA.astype({"k": "int8", "shop": "int8"})),
        fit("y ~ t + I(k * k * k) + k:shop"),
    )
