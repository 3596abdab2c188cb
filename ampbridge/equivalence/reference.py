"""The `linear` and `mlp` workloads in plain NumPy, written from docs/spec.md.

Backends that share a core share its mistakes, so this uses none of its code: it reads the workload's
data and settings, differentiates by hand, and branches where the core selects.
"""

from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from ampbridge.equivalence import low_precision

Array = npt.NDArray[Any]
F32 = np.float32
_TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float32": F32}
WORKLOADS = ("linear", "mlp")


def _single(x: Any) -> Any:
    x = np.asarray(x, np.float64)
    return np.where(np.abs(x) < 2.0**-126, 0.0, x).astype(F32)


class Reference:
    """Trains a workload under `exact` arithmetic. `weights` holds the master weights.

    Args:
        workload: The `linear` or the `mlp` workload.
    """

    def __init__(self, workload: Any) -> None:
        self._policy, self._optimizer = workload.policy, workload.optimizer
        self._half = _TYPES[self._policy.dtype]
        self._is_linear = workload.name == "linear"
        self.weights = {name: array.copy() for name, array in workload.state.items()}
        self._first = {name: np.zeros_like(array) for name, array in self.weights.items()}
        self._second = dict(self._first)
        self._owed, self._sites = dict(self._first), low_precision.sites(self.weights)
        if not self._policy.master_weights:
            self.weights = {name: self._round(array).astype(F32) for name, array in self.weights.items()}
        self._accumulated: list[dict[str, Array]] = []
        self._updates = self._growth_tracker = 0

        rule = self._policy.loss_scale
        self._dynamic = self._policy.dtype == "float16"
        self._backoff = F32(getattr(rule, "backoff_factor", 0.5))
        self._interval = getattr(rule, "growth_interval", 2000)
        self._scale = F32(getattr(rule, "init_scale", 65536) if self._dynamic else 1)

    def _round(self, x: Any) -> Array:
        if self._half is F32:  # Nothing is rounded until it is kept.
            return np.asarray(x, np.float64)
        return np.asarray(_single(x).astype(self._half), np.float64)

    def _product(self, a: Array, b: Array, gradient: int | None = None) -> Array:
        """`a @ b`. `gradient` is the place of the operand that is the output's gradient, if one is."""
        if self._policy.fp8 is None:
            return np.asarray(a @ b)
        left = low_precision.quantized(a, 1, self._policy.fp8, is_gradient=gradient == 0)
        return np.asarray(left @ low_precision.quantized(b, 0, self._policy.fp8, is_gradient=gradient == 1))

    def _gradients(self, batch: tuple[Array, ...]) -> tuple[float, dict[str, Array]]:
        """Return the loss, and the gradients of the scaled loss."""
        names = ["linear"] if self._is_linear else ["first", "second", "head"]
        kernels = [self._round(self.weights[f"{name}.weight"]) for name in names]
        x, inputs, slopes = batch[0].astype(np.float64), [], []
        for name, kernel in zip(names, kernels, strict=True):
            inputs.append(self._round(x))
            x = self._round(self._product(inputs[-1], kernel) + self._round(self.weights[f"{name}.bias"]))
            if name == "first":
                x = np.maximum(x, 0)
                slopes.append(1.0 * (x > 0))
            elif name == "second":
                x = np.tanh(x)
                slopes.append(1 - x * x)
            else:
                slopes.append(np.ones_like(x))
        if self._is_linear:
            loss, back = x.mean(), np.full_like(x, float(self._scale) / x.size)
        else:
            loss, back = ((x - batch[1]) ** 2).mean(), 2 * (x - batch[1]) * float(self._scale) / x.size

        gradients = {}
        for name, kernel, seen, slope in reversed(list(zip(names, kernels, inputs, slopes, strict=True))):
            back = self._round(np.where(slope == 0, 0, back * slope))
            gradients[f"{name}.weight"] = self._round(self._product(seen.T, back, 1)).astype(F32)
            gradients[f"{name}.bias"] = self._round(back.sum(0)).astype(F32)
            back = self._product(back, kernel.T, 0)
        return float(F32(loss)), gradients

    def step(self, batch: tuple[Array, ...]) -> tuple[float, bool, float]:
        """Train on one batch, and return the loss, whether the update was skipped, and the new loss scale."""
        with np.errstate(all="ignore"):
            loss, gradients = self._gradients(batch)
            self._accumulated.append({name: g / self._scale for name, g in gradients.items()})
            if len(self._accumulated) < self._policy.accumulate:
                return loss, False, float(self._scale)
            count = F32(len(self._accumulated))
            sums = {name: np.sum([each[name] for each in self._accumulated], axis=0) for name in gradients}
            self._accumulated = []
            norm = F32(np.sqrt(sum((g.astype(np.float64) ** 2).sum() for g in sums.values())) / count)
        skipped = not np.isfinite(norm)
        if not skipped:
            limit = self._policy.clip_norm
            factor = (F32(limit) / norm if limit and norm > limit else F32(1)) / count
            self._updates += 1
            for name, g in sums.items():
                (self._adamw if self._is_linear else self._nesterov)(name, g * factor)
        if self._dynamic:
            self._update_scale(skipped)
        return loss, skipped, float(self._scale)

    def _update_scale(self, skipped: bool) -> None:
        self._growth_tracker = 0 if skipped else self._growth_tracker + 1
        if skipped:
            self._scale = self._scale * self._backoff
        elif self._growth_tracker == self._interval:
            self._scale, self._growth_tracker = self._scale * F32(2), 0

    def _nesterov(self, name: str, g: Array) -> None:
        momentum = F32(self._optimizer.momentum)
        self._first[name] = self._first[name] * momentum + g
        self._subtract(name, (g + self._first[name] * momentum) * F32(self._optimizer.lr))

    def _adamw(self, name: str, g: Array) -> None:
        settings, w = self._optimizer, self.weights[name]
        (beta1, beta2), lr = settings.betas, F32(settings.lr)
        m = self._first[name] = self._first[name] * F32(beta1) + g * F32(1 - beta1)
        v = self._second[name] = self._second[name] * F32(beta2) + g * g * F32(1 - beta2)
        spread = np.sqrt(v) / np.sqrt(F32(1 - beta2**self._updates)) + F32(settings.eps)
        self._subtract(
            name, m / spread * (lr / F32(1 - beta1**self._updates)) + w * (lr * F32(settings.weight_decay))
        )
        if settings.moments == "bfloat16":
            self._first[name] = m.astype(ml_dtypes.bfloat16).astype(F32)
            self._second[name] = low_precision.stochastic(v, self._words(name) >> 16, ml_dtypes.bfloat16)

    def _words(self, name: str) -> Array:
        shape, seed = self.weights[name].shape, self._policy.seed or 0
        return low_precision.words(shape, seed, self._updates, self._sites[name])

    def _subtract(self, name: str, change: Array) -> None:
        w, rounding = self.weights[name], self._policy.rounding
        if rounding == "kahan":
            self.weights[name], self._owed[name] = low_precision.kahan(
                w, self._owed[name], change, self._half
            )
        elif rounding == "stochastic":
            self.weights[name] = low_precision.stochastic(w - change, self._words(name) & 0xFFFF, self._half)
        else:
            self.weights[name] = (
                w - change if self._policy.master_weights else self._round(w - change).astype(F32)
            )
