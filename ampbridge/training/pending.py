"""The gradients between `backward` and `update`, in a loop that calls the parts of a step itself."""

from ampbridge.backend import MicroBatch, Tensor
from ampbridge.training.gradients import present
from ampbridge.training.step import Step


class PendingBackward:
    """One micro-batch. Its gradients stay scaled until a second loss or the user needs them unscaled."""

    def __init__(self, step: Step, batch: MicroBatch) -> None:
        self._step, self._batch = step, batch
        self._unscaled: dict[str, Tensor] | None = None

    def _unscale(self, batch: MicroBatch) -> dict[str, Tensor]:
        """Overflows are noted first, since an edit such as a clamp can hide them."""
        step, gradients = self._step, present(self._step.weights, batch)
        _, found_inf = step.measure(gradients, batch["divisor"])
        earlier = self._batch["found_inf"]
        self._batch["found_inf"] = (
            found_inf if earlier is None else step.backend.ops.either(earlier, found_inf)
        )
        return step.unscaled(gradients, batch["divisor"])

    def gradients(self) -> dict[str, Tensor]:
        """The same mapping on every call, so nothing is unscaled twice."""
        if self._unscaled is None:
            self._unscaled = self._unscale(self._batch)
            self._batch["gradients"] = []
        return self._unscaled

    @property
    def weight(self) -> Tensor | None:
        return self._batch["weight"]

    def add(self, batch: MicroBatch) -> None:
        """Another loss of the same micro-batch."""
        f, sums = self._step.f, self.gradients()
        for name, gradient in self._unscale(batch).items():
            sums[name] = gradient if sums.get(name) is None else f.add(f.take(sums[name]), gradient)
        self._batch["loss"] = f.add(self._batch["loss"], batch["loss"])
        if "reduced_in_backward" in batch:
            self._batch["reduced_in_backward"] |= batch["reduced_in_backward"]
        if batch["scale"] is not None:
            self._batch["scale"] = batch["scale"]

    def move_to(self, step: Step) -> None:
        """Go on in the step that has taken over after a change to the models. `gradients` came before it."""
        ops, sums, batch = step.backend.ops, self.gradients(), self._batch
        pairs, earlier = step.state.inherited.items(), self._step.weights
        moved = {w.name: sums[old.name] for w, old in pairs if old.name in sums}
        sums.clear()
        sums.update(moved)
        flags = ops.unpack(ops.cast(batch["found_inf"], "float32"), [()] * len(earlier))
        found, zero = dict(zip(earlier, flags, strict=True)), step.f.number(0)
        kept = {w: found[old] for w, old in pairs}
        batch["found_inf"] = ops.pack([kept.get(w, zero) for w in step.weights]) > zero
        if "reduced_in_backward" in batch:
            batch["reduced_in_backward"] = {w for w, old in pairs if old in batch["reduced_in_backward"]}
        self._step = step

    def batch(self) -> MicroBatch:
        if self._unscaled is None:
            return self._batch
        edited = self._step.edited(self._unscaled)
        # Copies: the user may keep the tensors that they were shown, and a fused kernel overwrites its input.
        f = self._step.f
        gradients = [f.mul(edited[w], f.number(1)) if w in edited else None for w in self._step.weights]
        return {**self._batch, "gradients": gradients, "divisor": self._step.f.number(1)}
