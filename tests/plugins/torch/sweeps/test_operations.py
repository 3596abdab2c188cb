"""Every operation of torch's OpInfo database, fed by a projection, forward and backward, against float32."""

import contextlib
import itertools
import random
import sys

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ampbridge import MixedPrecision, Policy, optim
from ampbridge.backend import word_set
from ampbridge_torch.autocast.native import NativeContext

pytestmark = pytest.mark.filterwarnings("ignore")

EXCEPTIONS = {
    # The sample inverts a product of two thin matrices, which is no longer singular once it is rounded.
    "linalg.pinv.singular": ["native"],
}
POLICIES = [
    Policy(dtype, arithmetic=arithmetic, loss_scale=1)
    for arithmetic in ("native", "exact")
    for dtype in ("float16", "bfloat16")
]
FEEDS = {"all": slice(None), "the first": slice(1), "all but the first": slice(1, None)}
"""Which floating-point operands come from a projection. The others are float32, as a model's data is."""
TOLERANCE = 4
"""In units of the half type's epsilon, relative to the largest element of the tensor."""
RANDOM = word_set("""normal normal.in_place uniform bernoulli cauchy exponential geometric log_normal rand_like
    randn_like multinomial empty_like new_empty new_empty_strided nn.functional.fractional_max_pool3d""")
"""Their values are unset, or drawn in a way that depends on the type. They must run, and give the same shapes."""


class Projection(torch.nn.Linear):
    """The identity, so that each sample stays inside its operation's domain."""

    def __init__(self):
        super().__init__(1, 1, bias=False)
        torch.nn.init.ones_(self.weight)

    def forward(self, x):
        return super().forward(x.unsqueeze(-1)).squeeze(-1).clone()


def is_operand(value):
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32 and value.layout == torch.strided


def representable(x):
    """Round to what both half types hold, so that every run starts from the same values."""
    return x.detach().clamp(-1e4, 1e4).half().bfloat16().float()


def as_real(x):
    x = x if x.layout == torch.strided else x.to_dense()
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


class Call:
    """One sample of one operation, with some of its operands fed by the projection."""

    def __init__(self, op, function, sample, feed):
        self.op, self.function, self.sample = op, function, sample
        leaves, self.tree = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.leaves = [representable(x) if is_operand(x) else x for x in leaves]
        operands = [i for i, x in enumerate(leaves) if is_operand(x)]
        self.fed = operands[FEEDS[feed]] if feed == "all" or len(operands) > 1 else []
        self.trained = [i for i in self.fed if leaves[i].requires_grad]

    def run(self, project, differentiate):
        """Return the results, then the gradients. `differentiate` calls a loss function and its backward."""
        leaves = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in self.leaves]
        sources, results = [leaves[i].requires_grad_() for i in self.trained], []

        def loss_fn():
            fed = list(leaves)
            for i in self.fed:
                fed[i] = project(leaves[i]) if i in self.trained else project(leaves[i]).detach()
            first, args, kwargs = tree_unflatten(fed, self.tree)
            torch.default_generator.manual_seed(0)
            output = self.sample.output_process_fn_grad(self.function(first, *args, **kwargs))
            results.extend(as_real(x) for x in tree_leaves(output) if isinstance(x, torch.Tensor))
            terms = [(x.float() * cotangent(x)).sum() for x in results if x.requires_grad]
            return sum(terms, torch.zeros(()))

        differentiate(loss_fn)
        gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in sources]
        return [as_real(x.detach()).double() for x in (*results, *gradients)]


def cotangent(x):
    return (torch.arange(x.numel()) * 5 % 7 + 1).reshape(x.shape) / 8


def plain_backward(loss_fn):
    loss = loss_fn()
    if loss.requires_grad:
        loss.backward()


def difference(name, found, expected, half):
    """Describe how the results differ from float32's, or return None."""
    if [x.shape for x in found] != [x.shape for x in expected]:
        return "other shapes"
    for position, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        finite = theirs.isfinite()
        if finite.any() and name not in RANDOM:
            size = theirs[finite].abs().max().clamp(min=1)
            error = float((ours - theirs)[finite].abs().max() / size / half.eps)
            if not error <= TOLERANCE:
                return f"tensor {position} is {error:.3g} epsilons off"
    return None


def fits(tensors, half):
    return all((x[x.isfinite()].abs() < half.max).all() for x in tensors)


def calls(op, count):
    torch.default_generator.manual_seed(0)
    samples = list(op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd))
    for sample in random.Random(0).sample(samples, min(count, len(samples))):
        for function, feed in itertools.product(filter(None, (op.op, op.inplace_variant)), FEEDS):
            if (call := Call(op, function, sample, feed)).fed:
                yield call, f"{'in place, ' if function is not op.op else ''}{feed} fed"


def sweep(ops, count):
    models = [Projection() for _ in POLICIES]
    runs = [MixedPrecision(m, optim.SGD(0), policy) for m, policy in zip(models, POLICIES, strict=True)]
    compared, failures = {}, {}
    for op in ops:
        for call, label in calls(op, count):
            expected = None
            with contextlib.suppress(Exception):  # Then float32 refuses it too.
                expected = call.run(torch.clone, plain_backward)
            for policy, model, amp in zip(POLICIES, models, runs, strict=True):
                half = torch.finfo(getattr(torch, policy.dtype))
                if expected is None or not fits(expected, half):
                    continue
                compared[op.full_name] = compared.get(op.full_name, 0) + 1
                try:
                    fault = difference(op.full_name, call.run(model, amp.step), expected, half)
                except Exception as error:
                    fault = f"{type(error).__name__}: {error}"[:150]
                if fault:
                    where = f"{policy.dtype}, {label}: {fault}"
                    failures.setdefault(op.full_name, {}).setdefault(policy.arithmetic, where)
    expected = {name: EXCEPTIONS[name] for name in EXCEPTIONS if name in compared}
    assert {name: sorted(faults) for name, faults in failures.items()} == expected, failures
    return compared


@pytest.fixture
def operations(monkeypatch):
    # The lists of operations must be enough, without the second try that is meant for other libraries' own.
    monkeypatch.setattr(NativeContext, "retries", False)
    # The import would freeze `torch.backends`' flags and load a Hypothesis profile, for all later tests.
    with pytest.MonkeyPatch.context() as patch, getattr(torch.backends, "__allow_nonbracketed_mutation")():
        patch.setitem(sys.modules, "hypothesis", None)
        from torch.testing._internal.common_methods_invocations import op_db
    assert not torch.backends.flags_frozen()
    with torch.device("cpu") if torch.cuda.is_available() else contextlib.nullcontext():
        yield [op for op in op_db if torch.float32 in op.supported_dtypes("cpu")]


def test_a_seeded_draw_of_operations(operations):
    assert len(sweep(random.Random(0).sample(operations, 40), 2)) > 30


@pytest.mark.long
def test_every_operation(operations):
    assert len(sweep(operations, 6)) >= 647
