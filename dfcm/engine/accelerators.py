"""Accelerators of the fixed-point iteration: L-BFGS and Anderson acceleration."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dfcm.array_types import Array
from dfcm.dataflow import memory
from dfcm.engine.convergence import Evaluation
from dfcm.kernels.clusters import Clusters

# Predicts the fixed point better than the textbook update does, or returns None.
TargetFunction = Callable[[Evaluation], Array | None]

_MAX_HISTORY, _MAX_HISTORY_BYTES = 24, 1 << 25  # limits of the L-BFGS history
_UPPER_TRIANGLE = np.triu(np.ones((_MAX_HISTORY, _MAX_HISTORY)))


class Accelerator:
    """The base class, which does not accelerate. It serves m=1, where updates are not smooth."""

    def propose_state(
        self, current: Evaluation, update: Array, predict_target: TargetFunction | None
    ) -> Array:
        """Return the next state to evaluate: the object `update` itself for a textbook step."""
        target = predict_target(current) if predict_target else None
        return update if target is None else target

    def record_trial(self, current: Evaluation, trial: Evaluation, is_better: bool) -> None:
        """Record the evaluation of the last proposal, and whether it was accepted."""

    def extrapolate_objective(self, current: Evaluation, proposal: Array) -> Evaluation | None:
        """Predict the evaluation at a nearby `proposal` without a pass, or return None."""
        return None

    def create_warm_start(self) -> Accelerator:
        """Return an accelerator for a similar problem, such as more rows of the same data."""
        return type(self)()


def create_accelerator(clusters: Clusters) -> Accelerator:
    if clusters.m == 1:
        return Accelerator()
    return AndersonAccelerator() if clusters.variant.has_custom_distance else LBFGS()


class LBFGS(Accelerator):
    """L-BFGS on the centers. The gradient follows from the sums, so it costs no further pass."""

    def __init__(
        self, steps: Array | None = None, gradient_differences: Array | None = None
    ) -> None:
        self.steps, self.gradient_differences = steps, gradient_differences  # each (history, k × d)
        self.trust_radius = math.inf  # the longest step that one center may take
        self.failure_count = 0

    def create_warm_start(self) -> LBFGS:
        return LBFGS(self.steps, self.gradient_differences)

    def extrapolate_objective(self, current: Evaluation, proposal: Array) -> Evaluation | None:
        # With partial distances, the gradient is the surrogate's and not the objective's.
        return None if current.clusters.transform.partial else current.extrapolate_to(proposal)

    def propose_state(
        self, current: Evaluation, update: Array, predict_target: TargetFunction | None
    ) -> Array:
        mass = current.mass
        if self.failure_count >= 3 or not mass.any(axis=1).all():
            self.steps = self.gradient_differences = None
            return update
        if self.steps is None or self.gradient_differences is None:
            return super().propose_state(current, update, predict_target)
        clusters, steps, differences = current.clusters, self.steps, self.gradient_differences
        centers, gradient = clusters.centers, current.gradient.ravel()
        products = (steps @ differences.T) * _UPPER_TRIANGLE[: len(steps), : len(steps)]
        inverse = np.linalg.inv(products)
        alphas = inverse @ (steps @ gradient)
        explained = (alphas @ differences).reshape(centers.shape)
        # The two-loop recursion in compact matrix form. Its initial inverse Hessian is given by
        # `predict_target`, or else is the textbook update lengthened by a factor of 1 to 3.
        target = (
            predict_target(_subtract_from_gradient(current, explained)) if predict_target else None
        )
        if target is None:
            inverse_mass = np.divide(1, mass, out=np.zeros_like(mass), where=mass > 0)
            weighted_norm = (differences[-1].reshape(centers.shape) ** 2 * inverse_mass).sum()
            step = ((gradient - explained.ravel()).reshape(centers.shape) * inverse_mass).ravel()
            step *= min(max(products[-1, -1] / weighted_norm, 1), 3)
        else:
            step = (centers - target[:, : clusters.d]).ravel()
        step += (products.diagonal() * alphas - differences @ step) @ inverse @ steps
        state = update.copy()
        state[:, : clusters.d] = centers - step.reshape(centers.shape)
        length = current.compute_step_lengths(state).max()
        if length <= (limit := min(self.trust_radius, current.spread)):
            return state
        limit = min(max(limit, current.compute_step_lengths(update).max()), length)
        return clusters.state + (state - clusters.state) * (limit / length)

    def record_trial(self, current: Evaluation, trial: Evaluation, is_better: bool) -> None:
        step, gradient = trial.clusters.centers - current.clusters.centers, current.gradient
        length = current.compute_step_lengths(trial.clusters.state).max()
        self.trust_radius = max(self.trust_radius, 3 * length) if is_better else length / 3
        self.failure_count = 0 if is_better else self.failure_count + 1
        gradient_difference, scaled_step = trial.gradient - gradient, current.mass * step
        curvature, max_curvature = np.vdot(step, gradient_difference), np.vdot(step, scaled_step)
        if not max_curvature > 0:
            return
        # If the curvature s·y is too small, damp y to keep the inverse Hessian positive definite.
        if curvature <= 1e-6 * max_curvature:
            target_curvature = max(-np.vdot(step, gradient) / 4, 1e-6 * max_curvature)
            damping = (target_curvature - curvature) / max_curvature
            gradient_difference = gradient_difference + scaled_step * damping
        pair = np.array([step, gradient_difference]).reshape(2, 1, -1)
        pair /= math.sqrt(max_curvature)
        del step, gradient_difference, gradient, scaled_step  # each has the shape of the centers
        if self.steps is None or self.gradient_differences is None:
            self.steps, self.gradient_differences = pair
        else:
            capacity = memory.cap_to_budget(1 / 32, _MAX_HISTORY_BYTES) // pair[0].nbytes
            tail = slice(1 - min(max(capacity, 2), _MAX_HISTORY), None)
            self.steps = np.concatenate([self.steps[tail], pair[0]])
            self.gradient_differences = np.concatenate([self.gradient_differences[tail], pair[1]])


def _subtract_from_gradient(current: Evaluation, offset: Array) -> Evaluation:
    """Return `current` with `offset`, of shape (k, d), subtracted from its gradient."""
    values = current.sums.values.copy()
    values[:, : current.clusters.d] += offset
    return Evaluation(current.clusters, replace(current.sums, values=values))


class AndersonAccelerator(Accelerator):
    """Anderson acceleration. It needs no gradient, so it suits states with more than centers."""

    def __init__(self) -> None:
        self.residuals: deque[Array] = deque(maxlen=9)
        self.targets: deque[Array] = deque(maxlen=9)
        self.trust_radius = 4.0  # the longest extrapolation, in residual norms
        self.was_capped = False

    def propose_state(
        self, current: Evaluation, update: Array, predict_target: TargetFunction | None
    ) -> Array:
        target = super().propose_state(current, update, predict_target)
        residual = (target - current.clusters.state).ravel()
        self.residuals.append(residual)
        self.targets.append(target.ravel())
        self.was_capped = False
        if len(self.targets) < 2:
            return target
        history = np.array([self.residuals, self.targets])
        residual_differences, target_differences = history[:, 1:] - history[:, :-1]
        gram = residual_differences @ residual_differences.T
        if not gram.diagonal().all():
            return target
        gram.flat[:: len(gram) + 1] *= 1 + 1e-8
        step = -np.linalg.solve(gram, residual_differences @ residual) @ target_differences
        if (step + residual) @ residual < 0:  # it points back to a saddle point; move away instead
            step = -step
        length, limit = np.linalg.norm(step), self.trust_radius * np.linalg.norm(residual)
        self.was_capped = bool(length > limit)
        return target + (step * (limit / length) if self.was_capped else step).reshape(target.shape)

    def record_trial(self, current: Evaluation, trial: Evaluation, is_better: bool) -> None:
        if not is_better:
            self.trust_radius = max(self.trust_radius / 4, 1.0)
            self.residuals.clear()
            self.targets.clear()
        elif self.was_capped:
            self.trust_radius *= 3
