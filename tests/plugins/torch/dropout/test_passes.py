"""Seeded dropout from one pass to the next, in recomputed blocks, and in compiled steps."""

import copy
import functools
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from ampbridge import AmpError, MixedPrecision, Policy, optim
from ampbridge_torch.private.compiler import can_trace_autograd
from ampbridge_torch.private.tensors import function_modes
from torch_masks import assert_masked_by, factors, seeded


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


class Shown(nn.Linear):
    """Its extras are two masks."""

    def __init__(self):
        super().__init__(1, 1)

    def forward(self):
        return super().forward(torch.ones(1)).sum(), [F.dropout(torch.ones(64)) for _ in range(2)]


def assert_masks_of(step, masks):
    for site, mask in enumerate(masks):
        assert_masked_by(mask, factors((64,), 0.5, site, step))


def test_each_micro_batch_has_its_masks_and_a_resumed_run_goes_on():
    model, modes = Shown(), function_modes()
    amp = seeded(model, "bfloat16", "native", accumulate=2)
    for step in (1, 2, 3):
        assert_masks_of(step, amp.step(model).extras)
    with pytest.raises(ZeroDivisionError):
        amp.step(lambda: model() and 1 / 0)
    with amp.autocast():
        for step in (4, 5, 6):
            loss, masks = model()
            assert_masks_of(step, masks)
            amp.backward(loss)
            amp.update()
    other = Shown()
    resumed = seeded(other, "bfloat16", "native", accumulate=2)
    resumed.load_state_dict(amp.state_dict())
    assert_masks_of(7, resumed.step(other).extras)
    assert function_modes() == modes


def directly(function, x):
    return function(x)


REENTRANT = functools.partial(checkpoint, use_reentrant=True)
HOOKED = functools.partial(checkpoint, use_reentrant=False)


class Blocks(nn.Module):
    """It is time first, and its batch is the longer, so a block must also get back what its layers were last given."""

    def __init__(self, stack=True):
        super().__init__()
        self.first, self.attention = nn.Linear(4, 4), nn.MultiheadAttention(4, 2, 0.3)
        self.stack, self.last = nn.GRU(4, 4, 2, dropout=0.3) if stack else None, nn.Linear(4, 4)
        self.outer = self.inner = directly

    def attend(self, x):
        x = F.dropout(x, 0.2).tanh()
        return F.dropout(self.attention(x, x, x, need_weights=False)[0], 0.2).tanh()

    def block(self, x):
        x = F.dropout(self.inner(self.attend, F.dropout(x, 0.2)), 0.2)
        return x if self.stack is None else self.stack(x)[0]

    def forward(self, x):
        x = self.outer(self.block, F.dropout(self.first(x), 0.2))
        return F.dropout(self.outer(lambda x: self.last(F.dropout(x)), x)).square().sum()


def eagerly(amp, model):
    return amp.compile(model, "eager")


def trained(model, make_step=eagerly, steps=3, **settings):
    model, x = copy.deepcopy(model), torch.linspace(-1, 1, 60).view(3, 5, 4).sin()
    amp = seeded(model, **{"dtype": "float16", "clip_norm": 1.0} | settings)
    step = make_step(amp, model)
    reports = [step(x) for _ in range(steps)]
    assert all(report.applied for report in reports)
    return [float(report.loss) for report in reports], amp.master_weights()


def recomputing(model, outer, inner=directly):
    model = copy.deepcopy(model)
    model.outer, model.inner = outer, inner
    return model


def in_one_block(amp, model):
    def step(x):
        with amp.autocast():
            amp.backward(model(x))
        return amp.update()

    return step


NESTINGS = {
    "re-entrant": (REENTRANT, directly),
    "hooked": (functools.partial(HOOKED, preserve_rng_state=False), directly),
    "hooked twice": (HOOKED, HOOKED),
    "hooked in re-entrant": (REENTRANT, HOOKED),
    "re-entrant in hooked": (HOOKED, REENTRANT),
}
USUAL = [("hooked in re-entrant", "exact", eagerly), ("hooked", "native", eagerly)]
USUAL += [("re-entrant", "native", in_one_block)]


@pytest.mark.parametrize(
    ("nesting", "arithmetic", "loop"),
    [
        case if case in USUAL else long(*case)
        for case in itertools.product(NESTINGS, ("exact", "native"), (eagerly, in_one_block))
    ],
)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_recomputed_block_gets_its_masks_again(nesting, arithmetic, loop):
    model = Blocks()
    found = trained(recomputing(model, *NESTINGS[nesting]), loop, arithmetic=arithmetic)
    np.testing.assert_equal(found, trained(model, arithmetic=arithmetic))


def test_a_block_is_recomputed_for_the_models_own_derivative_and_after_later_passes():
    def gradient(segments):
        torch.manual_seed(0)
        model = nn.Sequential(
            *[layer for _ in range(3) for layer in (nn.Linear(4, 4), nn.Dropout(), nn.Tanh())]
        )
        amp, x, losses = seeded(model), torch.randn(5, 4, requires_grad=True), []
        for _ in range(2):
            with amp.autocast():
                y = checkpoint_sequential(model, segments, x, use_reentrant=False)
                losses.append(torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().sum())
        amp.backward(sum(losses))
        return amp.gradients()

    torch.testing.assert_close(gradient(3), gradient(1), rtol=0, atol=0)


class OwnCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.dropout(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(F.dropout(x), x, gradient)


@pytest.mark.parametrize("arithmetic", ["exact", "native"])
def test_a_recomputation_that_cannot_get_its_masks_is_refused(arithmetic):
    model = nn.Linear(4, 4)
    amp, x = seeded(model, arithmetic=arithmetic), torch.ones(4, requires_grad=True)
    with pytest.raises(AmpError, match="outside torch.utils.checkpoint"):
        amp.step(lambda: OwnCheckpoint.apply(model(x)).sum())

    def two_passes(x):
        for _ in range(2):
            with amp.autocast():
                x = F.dropout(model(x))
        return x

    with pytest.raises(AmpError, match="two autocast blocks"):
        HOOKED(two_passes, x)
    assert amp.step(lambda: F.dropout(model(x)).sum()).applied


def test_a_compiled_step_draws_the_masks_of_each_step_without_being_traced_again():
    def loss():
        ones = torch.ones(64) + 0 * model.bias
        masks = [
            F.dropout(ones),
            checkpoint(lambda x: F.dropout(x), ones, use_reentrant=False),
            F.dropout(ones),
        ]
        return masks[1].sum(), masks

    model = nn.Linear(1, 1)
    step = seeded(model, arithmetic="native").compile(
        loss, backend="aot_eager", fullgraph=can_trace_autograd()
    )
    assert_masks_of(1, step().extras)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_masks_of(2, step().extras)


@pytest.mark.parametrize(
    ("backend", "whole", "outer"),
    [
        long("aot_eager", True, HOOKED),
        long("aot_eager", True, directly),
        long("aot_eager", False, REENTRANT),
        long("inductor", True, HOOKED),
        long("inductor", False, directly),
    ],
)
def test_a_compiled_step_has_the_eager_bits_and_is_traced_once(backend, whole, outer):
    model, options = Blocks(stack=False), {"backend": backend, "fullgraph": whole and can_trace_autograd()}

    def compiled(amp, model):
        step, calls = amp.compile(model, **options), []

        def once(x):
            calls.append(x)
            with torch.compiler.set_stance("fail_on_recompile" if len(calls) > 1 else "default"):
                return step(x)

        return once

    np.testing.assert_equal(trained(recomputing(model, outer), compiled), trained(model))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:The step does not fit")
def test_masks_go_on_across_the_graph_break_at_a_recurrent_stack():
    model, settings = Blocks(), {"arithmetic": "native", "dtype": "float32"}
    found = trained(model, lambda amp, model: amp.compile(model, backend="aot_eager"), **settings)
    torch.testing.assert_close(found, trained(model, **settings))


@pytest.mark.parametrize(("outer", "arithmetic"), [long(HOOKED, "native"), long(REENTRANT, "exact")])
def test_compiled_layers_in_eager_checkpoints_get_their_masks_again(outer, arithmetic):
    class Layer(nn.Linear):
        def forward(self, x):
            return F.dropout(F.linear(x, self.weight, self.bias), 0.2)

    class Layers(nn.ModuleList):
        outer = staticmethod(directly)

        def forward(self, x):
            x = self[0](x)
            for layer in self[1:]:
                x = self.outer(layer, x)
            return x.square().sum()

    def with_compiled_layers(amp, model):
        model.outer = outer
        for layer in model[1:]:
            layer.compile(backend="aot_eager", fullgraph=True)
        return amp.compile(model, "eager")

    torch.compiler.reset()
    model = Layers([nn.Linear(4, 4), *[Layer(4, 4) for _ in range(2)]])
    settings = {"arithmetic": arithmetic, "dtype": "float32"}
    torch.testing.assert_close(trained(model, with_compiled_layers, **settings), trained(model, **settings))


@pytest.mark.long
def test_a_step_compiled_for_any_shape_has_the_masks_of_each():
    model = nn.Linear(1, 1)
    amp = seeded(model, "bfloat16", "native")
    step = amp.compile(lambda x: (model(x).sum(), F.dropout(x)), backend="aot_eager", dynamic=True)
    for number, size in enumerate((30, 41, 52), 1):
        assert_masked_by(step(torch.ones(size, 1)).extras, factors((size, 1), 0.5, step=number))


@pytest.mark.long
def test_a_traced_branch_is_refused_only_if_it_has_seeded_dropout():
    def step(amp, function):
        def loss(x):
            return torch.cond(x.sum() > 0, lambda y: function(y), lambda y: y.cos(), (model(x),)).sum()

        torch.compiler.reset()
        return amp.step(loss, torch.ones(4))

    model = nn.Linear(4, 4)
    assert step(MixedPrecision(model, optim.SGD(), Policy("float32")), F.dropout).applied
    amp = seeded(model, arithmetic="native")
    assert step(amp, torch.sin).applied
    with pytest.raises(
        Exception, match="inside torch.cond|Cond doesn't work"
    ):  # Old releases hide the cause.
        step(amp, F.dropout)


def test_diagnose_sees_the_masks_of_the_next_step_and_leaves_them_to_it():
    model, seen = Shown(), []
    amp = seeded(model, "float16", "native")
    amp.step(model)

    def loss():
        value, masks = model()
        seen.append(masks)
        return value

    assert amp.diagnose(loss).cause is None
    assert len(seen) > 1
    for masks in (*seen[:2], amp.step(model).extras):
        assert_masks_of(2, masks)


def test_diagnose_finds_an_overflow_behind_recomputed_dropout():
    model = recomputing(Blocks(), HOOKED)
    model.last.weight.detach().mul_(1e7)
    diagnosis = seeded(model, "float16", "native").diagnose(model, torch.randn(3, 5, 4))
    assert (diagnosis.cause, diagnosis.layer) == ("overflow", "last")
