"""Readers for the public reference data, which tests share."""

import re
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np


def _saturation(b, x):
    return b[0] * (1 - jnp.exp(-b[1] * x))


def _peaks(b, x):
    return b[0] * jnp.exp(-b[1] * x) + sum(b[i] * jnp.exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5))


def _decays(b, x):
    return sum(b[i] * jnp.exp(-b[i + 1] * x) for i in (0, 2, 4))


def _cycles(b, x):
    waves = ((12, b[1], b[2]), b[3:6], b[6:9])
    return b[0] + sum(c * jnp.cos(2 * np.pi * x / p) + s * jnp.sin(2 * np.pi * x / p) for p, c, s in waves)


NIST_MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": _saturation,
    "Chwirut1": lambda b, x: jnp.exp(-b[0] * x) / (b[1] + b[2] * x),
    "ENSO": _cycles,
    "Gauss1": _peaks,
    "Gauss3": _peaks,
    "Hahn1": lambda b, x: jnp.polyval(b[3::-1], x) / (1 + x * jnp.polyval(b[:3:-1], x)),
    "Lanczos1": _decays,
    "Lanczos2": _decays,
    "MGH10": lambda b, x: b[0] * jnp.exp(b[1] / (x + b[2])),
    "Misra1a": _saturation,
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Nelson": lambda b, x: b[0] - b[1] * x[:, 0] * jnp.exp(-b[2] * x[:, 1]),
    "Rat42": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / np.pi,
}


class CurveFit(NamedTuple):
    residuals: object
    starts: np.ndarray
    certified: np.ndarray
    least: float

    def loss(self, b):
        return jnp.sum(self.residuals(b) ** 2)

    def reaches(self, value):
        """Six digits of the certified sum. The absolute part is for Lanczos1, whose sum is rounding error."""
        return bool(value <= self.least * (1 + 1e-6) + 1e-20)


def nist_fit(folder, name):
    """A nonlinear regression from the NIST/ITL Statistical Reference Datasets."""
    text = (folder / "nist_nonlinear" / f"{name}.dat").read_text()
    table = np.array([row.split() for row in re.findall(r"^\s*b\d+ =(.*)$", text, re.MULTILINE)], float)
    data = np.loadtxt(text.splitlines()[60:])
    x, y = data[:, 1:].squeeze(), np.log(data[:, 0]) if name == "Nelson" else data[:, 0]
    least = float(re.search(r"Residual Sum of Squares:(.*)", text)[1])
    return CurveFit(lambda b: NIST_MODELS[name](b, x) - y, table[:, :2].T, table[:, 2], least)


def portfolio(folder, number):
    """Mean returns, covariance and the published frontier of (return, variance), from Beasley's OR-Library."""
    numbers = np.array((folder / "portfolios" / f"port{number}.txt").read_text().split(), float)
    n = int(numbers[0])
    mean, deviation = numbers[1 : 1 + 2 * n].reshape(n, 2).T
    i, j, values = numbers[1 + 2 * n :].reshape(-1, 3).T
    correlation = np.zeros((n, n))
    correlation[i.astype(int) - 1, j.astype(int) - 1] = correlation[j.astype(int) - 1, i.astype(int) - 1] = values
    frontier = np.loadtxt(folder / "portfolios" / f"portef{number}.txt")
    return mean, correlation * np.outer(deviation, deviation), frontier


def table(folder, name):
    """Raw features and targets. Two classes are −1 and 1. scikit-learn's own sets need no folder."""
    import pandas as pd
    from sklearn import datasets

    if name in ("breast_cancer", "diabetes", "digits", "wine"):
        X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        return X, 2.0 * y - 1 if name == "breast_cancer" else y
    tables = folder / "tables"
    if name == "a9a":
        X, y = datasets.load_svmlight_file(tables / "a9a.libsvm.gz")
        return X.toarray(), y
    if name == "spambase":
        data = np.loadtxt(tables / "spambase.data.gz", delimiter=",")
        return data[:, :-1], 2 * data[:, -1] - 1
    if name == "colon":
        frame = pd.read_csv(tables / "colon_alon.csv.gz")
        return frame.iloc[:, 1:].to_numpy(), np.where(frame.iloc[:, 0] == "t", 1.0, -1.0)
    if name == "housing":
        data = pd.read_csv(tables / "california_housing.csv.gz").dropna().iloc[:, :-1].to_numpy()
    else:
        data = pd.read_csv(tables / "winequality-red.csv", sep=";").to_numpy()
    return data[:, :-1], data[:, -1]


def standardised(X):
    deviation = X.std(0)
    return (X - X.mean(0)) / np.where(deviation > 0, deviation, 1)


def with_ones(X):
    return np.column_stack([X, np.ones(len(X))])
