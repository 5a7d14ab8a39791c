"""The definitions as textbook algebra on full n x n matrices. Shares no code with the package."""

from types import SimpleNamespace

import numpy as np


def dummies(values):
    return np.column_stack([values == level for level in np.unique(values)]).astype(float)


def matrix_power(matrix, power):
    values, vectors = np.linalg.eigh(matrix)
    kept = values > 1e-9
    return vectors[:, kept] * values[kept] ** power @ vectors[:, kept].T


def fit(y, arm, common=None, interacted=None, *, offset=0, se="HC2", cluster=None, weight=None):
    """`arm` holds 0, 1, ...; `interacted` columns must be in `common` too."""
    y, arm = np.asarray(y, float), np.asarray(arm)
    n, arms = len(y), arm.max() + 1
    w = np.ones(n) if weight is None else np.asarray(weight, float)
    common, interacted = (
        np.zeros((n, 0)) if x is None else np.asarray(x, float).reshape(n, -1) for x in (common, interacted)
    )
    offset = np.zeros(n) + np.asarray(offset)
    offset -= np.average(offset, weights=w)

    def design(assigned):
        return np.column_stack(
            [
                *(assigned == a for a in range(arms)),
                common,
                *((assigned == a)[:, None] * interacted for a in range(1, arms)),
            ]
        )

    X = design(arm) * np.sqrt(w)[:, None]
    solver = np.linalg.pinv(X, rcond=1e-11)
    beta = solver @ ((y - offset) * np.sqrt(w))
    e = (y - offset) * np.sqrt(w) - X @ beta
    M = np.eye(n) - X @ solver
    residual_df = round(np.trace(M))
    under = [design(np.full(n, a)) for a in range(arms)]
    predictions = np.array([x @ beta + offset for x in under])
    means = predictions @ w / w.sum()
    weights_on_y = np.array([w @ x / w.sum() for x in under]) @ solver

    member = np.eye(n) if cluster is None else dummies(np.asarray(cluster))
    G = member.shape[1]
    correction = np.eye(n)
    if se[-1] in "23":
        for rows in member.T.astype(bool):
            correction[np.ix_(rows, rows)] = matrix_power(
                M[np.ix_(rows, rows)], -0.5 if se[-1] == "2" else -1
            )
    factor = {"HC1": n / residual_df, "CR1": G / (G - 1) * (n - 1) / residual_df}.get(se, 1)
    scores = (weights_on_y @ correction * e) @ member * np.sqrt(factor)
    spread = ((predictions - means[:, None]) * w / w.sum()) @ member * np.sqrt(G / (G - 1))
    sample, population = scores @ scores.T, (scores + spread) @ (scores + spread).T
    if se == "classical":
        sample = weights_on_y @ weights_on_y.T * (e @ e) / residual_df
        population = sample + spread @ spread.T

    def contrast(a, b, target="population"):
        c = np.eye(arms)[a] - np.eye(arms)[b]
        df = residual_df if cluster is None else G - 1
        if se[-1] == "2":
            P = M @ ((c @ weights_on_y @ correction)[:, None] * member)
            df = np.trace(P.T @ P) ** 2 / ((P.T @ P) ** 2).sum()
        covariance = sample if target == "sample" else population
        return {"estimate": c @ means, "std_error": np.sqrt(c @ covariance @ c), "df": df}

    return SimpleNamespace(
        means=means, sample=sample, population=population, contrast=contrast, influence=scores + spread
    )


def slopes(y, x, weight=None):
    """The least-squares slopes of y on x, with an intercept."""
    root = np.sqrt(np.ones(len(y)) if weight is None else np.asarray(weight, float))
    X = np.column_stack([np.ones(len(y)), np.asarray(x, float)]) * root[:, None]
    return np.linalg.lstsq(X, np.asarray(y, float) * root)[0][1:]
