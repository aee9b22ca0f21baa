"""Fit a line and a norm-bounded regression to real data, solve Ax = b, and see what a run can prove."""

import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_diabetes

import gdjax
import gdjax.plot
from gdjax import objectives, sets, theory

# 442 patients, ten measurements of each, and how far their diabetes had progressed a year later.
diabetes = load_diabetes(scaled=False)
X, y = diabetes.data, diabetes.target

print("1. A line: write the loss, and minimise it")
bmi = X[:, diabetes.feature_names.index("bmi")]
line = gdjax.minimize(lambda p: jnp.mean((p["slope"] * bmi + p["intercept"] - y) ** 2), {"slope": 0, "intercept": 0})
print(
    f"   gdjax:       progression = {line.x['slope']:.3f} × BMI {line.x['intercept']:+.2f}, converged: {line.converged}"
)
print("   np.polyfit:  progression = {:.3f} × BMI {:+.2f}".format(*np.polyfit(bmi, y, 1)))

print("\n2. Regression with ‖w‖ ≤ B, by the textbook's projected gradient descent")
Z, t, B = (X - X.mean(0)) / X.std(0) / len(y) ** 0.5, (y - y.mean()) / y.std() / len(y) ** 0.5, 0.3
loss, ball, w0 = objectives.LeastSquares(Z, t), sets.L2Ball(B), np.zeros(10)
plan = theory.plan(distance=B, lipschitz=loss.lipschitz(B), error=0.01)
least = gdjax.minimize(loss, w0, constraint=ball).value
print(f"   the theorem asks for {plan.steps} steps of size {plan.step_size:.2g}")
print(f"   {'output':<10}{'theorem':>12}{'proved gap':>12}{'true error':>12}")
runs = {}
for output in ("average", "weighted"):
    runs[output] = run = gdjax.gradient_descent(
        loss, w0, steps=plan.steps, step_size=plan.step_size, constraint=ball, output=output, history=10
    )
    print(f"   {output:<10}{plan.error:>12.1e}{run.gap:>12.1e}{max(run.value - least, 0):>12.1e}")

print("\n3. The same in one call, on the raw table, with a free intercept")
model = gdjax.linear_regression(X, y, constraint=sets.L2Ball(5.0))
norm, error = np.linalg.norm(model.weights), np.sqrt(np.mean((model.predict(X) - y) ** 2))
print(f"   ‖w‖ = {norm:.3f}, intercept {model.intercept:.1f}, root mean squared error {error:.1f}")

print("\n4. Ax = b")
A, b = np.array([[4.0, 1.0], [1.0, 3.0]]), np.array([1.0, 2.0])
descent = gdjax.gradient_descent(objectives.Quadratic(A, b), [0, 0], steps=50, step_size=0.25, output="last")
print(f"   by descent on ½xᵀAx − bᵀx:  {descent.x}")
print(f"   by gdjax.solve:             {gdjax.solve(A, b).x}")

gdjax.plot.convergence(runs, optimum=least, plan=plan).figure.savefig("convergence.png", dpi=120)
print("\nSaved convergence.png")
