"""A kernel says which formulas and storages it serves, and the core picks."""

import pytest

from ampbridge import Policy, optim
from ampbridge.backend import KernelOffer

WEIGHTS = {"w": 1, "v": 2}


@pytest.fixture
def offering(mix_in):
    """Offer an SGD kernel that leaves the weight `v` to the core. It returns the list of what it was handed."""

    def offer(**cases):
        handed = []

        @mix_in
        class Offers:
            def kernel_offers(self, optimizer):
                return [KernelOffer(self.sgd, **cases)]

            def sgd(self, job):
                handed.append((job.storage.kind, [weight.name for weight in job.gradients]))
                for weight in (weight for weight in job.gradients if weight.name != "v"):
                    cells = job.storage.cells(weight)
                    old = job.storage.decode(self.ops, [cell.read() for cell in cells])
                    new = job.storage.encode(self.ops, old - job.lr * job.gradients[weight])
                    for cell, value in zip(cells, new, strict=True):
                        cell.write(value)
                return [weight for weight in job.gradients if weight.name == "v"]

        return handed

    return offer


def trained(harness, optimizer=None, **settings):
    run = harness.dictated(Policy("float16", loss_scale=1, **settings), optimizer or optim.SGD(0.25), WEIGHTS)
    run.step(1 + 2**-10, 1)
    return run["w"], run["v"]


def test_a_kernel_gets_its_storage_and_the_formula_updates_what_it_leaves(harness, offering):
    handed = offering(storages=["float32", "rounded"], formulas=[optim.SGD])
    assert trained(harness) == (0.75 - 2**-12, 1.75)
    assert trained(harness, level="O2", master_weights=False) == (0.75, 1.75)
    assert handed == [("float32", ["w", "v", "trap"]), ("rounded", ["w", "v", "trap"])]


def test_a_kernel_is_not_handed_another_storage(harness, offering):
    handed = offering(storages=["float32"])
    assert trained(harness, level="O2", master_weights=False) == (0.75, 1.75)
    assert handed == []


@pytest.mark.parametrize("exact", [False, True])
def test_exact_arithmetic_uses_only_a_kernel_that_gives_the_formulas_bits(harness, offering, exact):
    handed = offering(storages=["float32"], exact=exact)
    assert trained(harness, arithmetic="exact") == (0.75 - 2**-12, 1.75)
    assert bool(handed) == exact


def test_a_subclass_gets_the_kernel_only_while_it_keeps_the_formula(harness, offering):
    class Renamed(optim.SGD):
        pass

    class Ascent(optim.SGD):
        def formula(self, f, lr, weight_decay, count):
            return lambda weight, gradient, slots: (f.add(weight, f.mul(gradient, lr)), slots)

    handed = offering(storages=["float32"], formulas=[optim.SGD])
    assert trained(harness, Ascent(0.25)) == (1.25 + 2**-12, 2.25)
    assert handed == []
    assert trained(harness, Renamed(0.25)) == (0.75 - 2**-12, 1.75)
    assert len(handed) == 1


def test_a_backend_with_the_single_kernel_hook_is_still_served(harness, mix_in):
    handed = []

    @mix_in
    class Released:
        def kernel(self, optimizer):
            return lambda job: handed.append(len(job.gradients)) or list(job.gradients)

    assert trained(harness) == trained(harness, arithmetic="exact") == (0.75 - 2**-12, 1.75)
    assert handed == [3]
