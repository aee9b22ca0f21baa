"""`minimize` with a set or a penalty, in time to a stated accuracy."""

import numpy as np

from benchmarks import datasets, harness
from benchmarks.problems import (
    Problem,
    classifier,
    correlated,
    membrane,
    quadratic,
    regression,
    report,
    squares,
    synthetic_classifier,
)

ORTHANT, SIMPLEX = ("box", 0.0, np.inf), ("simplex", 1.0)


def least_squares(rows, columns, seed, term):
    x0 = np.full(columns, 1 / columns) if term == SIMPLEX else np.zeros(columns)
    return Problem(squares, x0, correlated(rows, columns, seed), term)


def obstacle(side):
    return Problem(membrane, np.zeros(side**2), (np.full((side, side), 10 / side**2),), ("box", -np.inf, 0.3))


def portfolio(folder, number):
    mean, covariance, _ = datasets.portfolio(folder, number)
    return Problem(quadratic, np.full(len(mean), 1 / len(mean)), (covariance, mean / 20), SIMPLEX)


def run(options):
    folder = harness.reference_data()
    if options.confirm:
        problems = {
            "least squares, box, 2,000 × 600": (lambda: least_squares(2000, 600, 5, ("box", -0.02, 0.02)), "float32"),
            "lasso, 500 × 2,000": (lambda: least_squares(500, 2000, 6, ("l1", 0.03)), "float64"),
            "obstacle, 150²": (lambda: obstacle(150), "float64"),
            "diabetes, l1 ball": (lambda: regression(None, "diabetes", ("l1 ball", 1.0)), "float64"),
            "digits, l2 ball": (lambda: classifier(None, "digits", ridge=0.0, term=("l2 ball", 10.0)), "float64"),
        }
        public = {
            "portfolio, Hang Seng": (lambda: portfolio(folder, 1), "float64"),
            "a9a, lasso": (lambda: classifier(folder, "a9a", False, 0.0, ("l1", 1e-3)), "float64"),
            "housing, orthant": (lambda: regression(folder, "housing", ORTHANT), "float32"),
        }
    else:
        problems = {
            "least squares, orthant, 1,000 × 300": (lambda: least_squares(1000, 300, 0, ORTHANT), "float64"),
            "least squares, simplex, 1,000 × 500": (lambda: least_squares(1000, 500, 1, SIMPLEX), "float64"),
            "logistic, l1 ball, 500 × 5,000": (
                lambda: synthetic_classifier(500, 5000, 2, 0.0, ("l1 ball", 3.0)),
                "float64",
            ),
            "obstacle, 80²": (lambda: obstacle(80), "float64"),
            "breast cancer, l2 ball": (
                lambda: classifier(None, "breast_cancer", True, 0.0, ("l2 ball", 5.0)),
                "float64",
            ),
            "breast cancer, raw, box": (
                lambda: classifier(None, "breast_cancer", False, 0.0, ("box", -1.0, 1.0)),
                "float64",
            ),
        }
        public = {
            "portfolio, Nikkei": (lambda: portfolio(folder, 5), "float64"),
            "spambase, lasso": (lambda: classifier(folder, "spambase", True, 0.0, ("l1", 1e-3)), "float32"),
            "colon, lasso": (lambda: classifier(folder, "colon", True, 0.0, ("l1", 0.03)), "float64"),
        }
    report("Constrained and penalised", "at least 5; none below 1", problems | (public if folder else {}), options)
