import numpy as np

from ampbridge import Policy, optim
from ampbridge.conformance.harness import assert_same_state, batches


def test_a_backend_that_differentiates_functions_gives_the_same_bits(harness, mix_in):
    """As with `jax.vjp`, the loss is a plain array, and only the forward pass's pullback gives gradients."""

    def trained():
        policy = Policy("float16", level="O2", arithmetic="exact", accumulate=2, loss_scale=64)
        run = harness.network(policy, optim.AdamW(0.01))
        assert sum(run.run(*batch).skipped for batch in batches(6, overflows=[2])) == 1
        return run.amp.state_dict()

    expected = trained()

    @mix_in
    class Functional:
        def run_forward(self, loss_fn, batch, casting):
            with self.autocast(casting):
                loss, extras = loss_fn(*batch)
            by_value = super().backward
            return loss.value, extras, lambda scale: by_value(loss, scale, casting, None)

        def scalar(self, value, what):
            assert isinstance(value, np.ndarray)
            return value

        def backward(self, loss, scale, casting, tape, retain_graph=False):
            return tape(scale)

    assert_same_state(trained(), expected)
