"""`minimize` on smooth unconstrained problems, in time to a stated accuracy."""

import numpy as np

from benchmarks import datasets, harness
from benchmarks.problems import Problem, classifier, photograph, report, rosenbrock, synthetic_classifier


def curve(folder, name):
    fit = datasets.nist_fit(folder, name)
    return Problem(fit.loss, fit.starts[1])


def run(options):
    folder = harness.reference_data()
    if options.confirm:
        problems = {
            "Rosenbrock, 10": (lambda: Problem(rosenbrock, np.zeros(10)), "float64"),
            "softmax, wine, raw": (lambda: classifier(None, "wine", scaled=False), "float64"),
            "logistic, breast cancer, ridge 0.01": (lambda: classifier(None, "breast_cancer", ridge=1e-2), "float32"),
            "logistic, 5,000 × 1,000": (lambda: synthetic_classifier(5000, 1000, 7, 1e-3), "float64"),
            "denoising a flower, 400²": (lambda: photograph("flower.jpg", 400), "float64"),
        }
        public = {
            "curve, Gauss1": (lambda: curve(folder, "Gauss1"), "float64"),
            "logistic, spambase, raw": (lambda: classifier(folder, "spambase", scaled=False), "float64"),
            "logistic, a9a": (lambda: classifier(folder, "a9a", scaled=False), "float64"),
        }
    else:
        problems = {
            "Rosenbrock, 2": (lambda: Problem(rosenbrock, np.array([-1.2, 1])), "float64"),
            "Rosenbrock, 100": (lambda: Problem(rosenbrock, np.zeros(100)), "float64"),
            "logistic, breast cancer": (lambda: classifier(None, "breast_cancer"), "float64"),
            "logistic, breast cancer, raw": (lambda: classifier(None, "breast_cancer", scaled=False), "float64"),
            "softmax, digits": (lambda: classifier(None, "digits"), "float64"),
            "logistic, 20,000 × 200": (lambda: synthetic_classifier(20_000, 200, 0), "float64"),
            "denoising a temple, 200²": (lambda: photograph("china.jpg", 200), "float64"),
            "denoising a temple, 1000²": (lambda: photograph("china.jpg", 1000), "float32"),
        }
        public = {
            "logistic, spambase": (lambda: classifier(folder, "spambase"), "float32"),
            "logistic, colon": (lambda: classifier(folder, "colon", ridge=1e-2), "float64"),
        }
    report("Smooth, unconstrained", "at least 2; none below 0.8", problems | (public if folder else {}), options)
