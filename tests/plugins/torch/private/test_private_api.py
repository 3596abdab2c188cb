"""One test for each use in ampbridge_torch/private/.

replicas/test_replicas.py covers those for DDP, and integrations/keras_on_torch.py those for Keras.
"""

import sys

import pytest
import torch
from torch import nn
from torch._dynamo import config as dynamo_config
from torch._inductor import config as inductor_config
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from ampbridge_torch.autocast.registry import REGISTRY
from ampbridge_torch.private import (
    autograd,
    compiler,
    dispatcher,
    foreach,
    frames,
    marks,
    modes,
    modules,
    tensors,
)


class Listening(TorchFunctionMode):
    def __init__(self):
        self.heard = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.heard.append(func.__name__)
        return func(*args, **(kwargs or {}))


def test_function_modes():
    with Listening() as outer, Listening() as inner:
        assert tensors.function_modes()[-2:] == [outer, inner]


@pytest.mark.cpu
def test_a_mode_is_entered_in_the_place_of_its_kind_or_taken_off_from_anywhere():
    class Other(Listening):
        pass

    with torch.device("cpu"), Listening() as first, Other() as replaced:
        lowest = tensors.function_modes()[0]
        with modes.instead_of_its_kind(mode := Other()):
            assert tensors.function_modes() == [lowest, mode, first]
        with modes.pushed(mode):
            assert tensors.function_modes() == [lowest, first, replaced, mode]
        assert tensors.function_modes() == [lowest, first, replaced]


@pytest.mark.parametrize("reentrant", [True, False])
def test_the_function_that_a_checkpoint_calls_again_can_be_replaced(reentrant):
    calls = []

    def block(x):
        blocks, has_others = frames.open_checkpoints()
        assert not has_others
        for holder, name in blocks:
            function = getattr(holder, name)
            setattr(holder, name, lambda *args, function=function: calls.append("again") or function(*args))
        return x.sin()

    checkpoint(block, torch.ones((), requires_grad=True), use_reentrant=reentrant).backward()
    assert calls == ["again"]
    assert frames.open_checkpoints() == ([], False)


def test_another_function_that_may_recompute_is_noticed():
    class Own(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + frames.open_checkpoints()[1]

    assert checkpoint(Own.apply, torch.zeros(()), use_reentrant=False) == 1


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.cpu
def test_the_order_of_a_packed_sequence_is_found(kind):
    found = []

    class Looking(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in ("lstm", "gru", "rnn_tanh"):
                found.extend(frames.packed_layout())
            return func(*args, **(kwargs or {}))

    packed = nn.utils.rnn.pack_sequence([torch.ones(n, 1) for n in (1, 3, 2)], enforce_sorted=False)
    with Looking():
        kind(1, 1)(packed)
    assert (found[0].tolist(), found[1]) == ([1, 2, 0], False)


def test_without_function_modes():
    x = torch.ones(1)
    with Listening() as mode, autograd.without_function_modes():
        x.neg()
    assert mode.heard == []


def test_the_state_of_autograd():
    def state():
        return autograd.is_transforming(), autograd.allows_saved_tensor_hooks(), autograd.saved_tensor_hooks()

    seen = [state()]
    torch.func.grad(lambda x: seen.append(state()) or x)(torch.ones(()))
    with torch.autograd.forward_ad.dual_level(), torch.autograd.graph.saved_tensors_hooks(abs, id):
        seen.append(state())
    names_hooks = hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks")
    assert names_hooks or torch.__version__ < "2.10"
    under_hooks = (True, True, (abs, id)) if names_hooks else (True, False, None)
    assert seen == [(False, True, None), (True, False, None), under_hooks]


def test_versions_and_bases():
    x = torch.ones(2, 2)
    assert tensors.base_of(x.T) is x
    assert tensors.version_of(x) + 1 == tensors.version_of(x.add_(1))


def test_saved_buffer_names():
    module = nn.Module()
    module.register_buffer("later", None)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    assert modules.saved_buffer_names(module) == ["later"]


def test_the_skip_flag():
    weight = torch.ones(1, requires_grad=True)
    assert not foreach.supports_found_inf(torch.optim.AdamW([weight]))
    optimizer = torch.optim.AdamW([weight], fused=True)
    assert foreach.supports_found_inf(optimizer)
    weight.grad, optimizer.found_inf = torch.ones(1), torch.ones(())
    optimizer.step()
    assert (weight.item(), optimizer.state[weight]["step"].item()) == (1, 0)


def test_unwrap_compiled():
    module = nn.Linear(1, 1)
    assert modules.unwrap_compiled(torch.compile(module)) is module


def test_scoped_compiler_settings():
    with compiler.preserving_casts():
        assert inductor_config.emulate_precision_casts
    assert compiler.can_trace_autograd() == (torch.__version__ >= (2, 11))
    if compiler.can_trace_autograd():
        with compiler.tracing_autograd():
            assert dynamo_config.trace_autograd_ops


def test_plain_results():
    class Special(torch.Tensor):
        __torch_function__ = tensors.plain_results

    assert type(torch.ones(1).as_subclass(Special) + 1) is torch.Tensor


def test_constant_while_tracing():
    ours, theirs = (
        compiler.constant_while_tracing(lambda: 1),
        torch.compiler.assume_constant_result(lambda: 1),
    )
    assert vars(ours) == vars(theirs) != {}


def test_traceable_attention():
    layer, x = nn.MultiheadAttention(4, 2), torch.randn(3, 1, 4)
    weights = layer.in_proj_weight, layer.in_proj_bias, None, None, False, 0.0, *layer.out_proj.parameters()
    with Listening() as mode:
        result = compiler.traceable_attention()(x, x, x, 4, 2, *weights)
    assert mode.heard.count("linear") == 2
    torch.testing.assert_close(result, layer(x, x, x))


def test_tracing_errors():
    with pytest.raises(compiler.tracing_errors()):
        torch.compile(lambda x: x if x > 0 else -x, fullgraph=True, backend="eager")(torch.ones(()))


def test_list_kernels():
    values = [torch.tensor([[3.0, -4.0]]), torch.tensor(2.0)]
    assert foreach.flatten_all(values).tolist() == [3, -4, 2]
    assert foreach.norms(values, 2, torch.float64).tolist() == [5, 2]
    foreach.multiply_all(values, torch.tensor(2.0))
    foreach.copy_all(values[1:], [torch.tensor(7.0)])
    assert foreach.flatten_all(values).tolist() == [6, -8, 7]
    parts = foreach.unflatten_all(vector := torch.ones(3), values)
    foreach.fused_sgd(parts, values, lr=0.5, maximize=True)
    assert vector.tolist() == [4, -3, 4.5]
    foreach.zero_all(parts[:1])
    assert vector.tolist() == [0, 0, 4.5]


@pytest.mark.parametrize(("skip", "expected"), [(0.0, 0.95), (1.0, 1)])
def test_fused_adam(skip, expected):
    w, g, m, v, count = (torch.tensor([value]) for value in (1.0, 8.0, 0.0, 0.0, 1.0))
    settings = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "eps": 1.0, "weight_decay": 0.0}
    foreach.fused_adam(
        [w],
        [g],
        [m],
        [v],
        count=count,
        decoupled=True,
        grad_scale=torch.tensor(8.0),
        found_inf=torch.tensor(skip),
        **settings,
    )
    assert w.item() == pytest.approx(expected)


def test_a_fingerprint_changes_with_each_part_of_a_module():
    model = nn.Linear(1, 1)
    assert modules.own_parameters(model) == list(model.named_parameters())
    seen, old = [modules.fingerprint([model], False)], model.weight
    model.inner = nn.ReLU()
    seen.append(modules.fingerprint([model], False))
    model.register_buffer("mask", torch.ones(1))
    seen.append(modules.fingerprint([model], False))
    sharded = modules.fingerprint([model], True)
    model.weight = nn.Parameter(old.detach())
    seen.append(modules.fingerprint([model], False))
    assert len(set(map(tuple, seen))) == 4
    assert modules.fingerprint([model], True) == sharded


def test_gradient_hooks_are_found():
    before, after = (torch.ones(1, requires_grad=True) for _ in range(2))
    assert not tensors.has_gradient_hooks(before, 0)
    before.register_hook(print)
    after.register_post_accumulate_grad_hook(print)
    assert [tensors.has_gradient_hooks(t, n) for t in (before, after) for n in (0, 1)] == [1, 1, 1, 0]


def test_modes_that_were_left_on_are_taken_off():
    with Listening():
        before, restore = tensors.function_modes(), modes.save("cpu")
        for context in (Listening(), torch.autocast("cpu", torch.float16), torch.no_grad()):
            context.__enter__()
        inductor_config.emulate_precision_casts = True
        restore()
        assert tensors.function_modes() == before
    assert (torch.is_autocast_enabled("cpu"), torch.is_grad_enabled()) == (False, True)
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)
    assert not inductor_config.emulate_precision_casts


@pytest.mark.cpu  # A default device is a mode too, and would be taken off.
def test_an_interrupt_that_empties_the_mode_stack_stays_an_interrupt():
    def interrupt():
        torch.overrides._pop_mode()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), modes.keeping_interrupts(), Listening():
        interrupt()


def test_leaves():
    a, b = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    assert set(autograd.leaves(a * b + a + torch.ones(1))) == {a, b}


def test_a_stock_optimizer():
    optimizer = torch.optim.SGD([torch.ones(1)])
    assert foreach.is_stock(optimizer)
    for register in (optimizer.register_step_pre_hook, register_optimizer_step_pre_hook):
        with register(print):
            assert not foreach.is_stock(optimizer)


def test_the_dispatch_key_serves_only_the_thread_that_has_switched_it_on():
    assert REGISTRY.prepare()
    operator, x, seen = dispatcher.Operator("neg", "", ()), torch.ones(1), []

    def kernel(x):
        seen.append((dispatcher.owner(), dispatcher.is_inside_kernel()))
        with dispatcher.skipping():
            return operator.function()(x)

    assert operator in dispatcher.operators()
    library, before, owner = dispatcher.register({operator.full_name: kernel}), dispatcher.switch(), object()
    references = sys.getrefcount(owner)
    x.neg()
    dispatcher.Switch(owner, False).apply()
    try:
        assert x.neg().item() == -1
        with dispatcher.without_autocast():
            x.neg()
        del library
        x.neg()
    finally:
        before.apply()
    assert seen.pop() == (owner, False)
    assert (seen, dispatcher.switch(), sys.getrefcount(owner)) == ([], before, references)


def test_an_operator_takes_a_number_for_a_tensor():
    remainder = dispatcher.Operator("remainder_", "Tensor", ()).function()
    assert remainder(torch.tensor([7]), 4).item() == 3
    assert dispatcher.Operator("mm", "", ()).has_autocast_kernel("cuda")


def test_the_state_of_the_compiler():
    seen = []

    def backend(graph, inputs):
        seen.append(compiler.is_at_work())
        return graph

    def function(x):
        inner = checkpoint(lambda h: h + compiler.is_in_subgraph(), x, use_reentrant=False)
        return inner + 10 * compiler.is_in_subgraph()

    assert torch.compile(function, backend=backend, fullgraph=True)(torch.zeros((), requires_grad=True)) == 1
    assert (seen, compiler.is_at_work()) == ([True], False)


def test_a_mode_can_tell_the_calls_of_a_compiled_graph():
    seen = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if not torch.compiler.is_compiling() and "cos" in func.__name__:
                seen.append(compiler.is_call_of_a_graph())
            return func(*args, **(kwargs or {}))

    x = torch.ones(2, requires_grad=True)
    with Watching():
        torch.compile(lambda x: x.cos(), backend="aot_eager")(x)
        x.cos()
    assert seen == [True, False]


def test_code_that_may_run_again_in_the_backward_pass():
    x, seen = torch.ones(1, requires_grad=True), [autograd.may_run_in_backward()]
    for reentrant in (False, True):
        checkpoint(lambda h: seen.append(autograd.may_run_in_backward()) or h * 2, x, use_reentrant=reentrant)
    assert seen == [False, True, True]
    assert [tensors.has_storage(t) for t in (x, torch.ones(1, device="cpu").to_sparse())] == [True, False]


def test_marks_eagerly_and_in_a_graph():
    def function(x, y):
        rows = list(x)
        marks.mark(rows[0], "flag")
        return torch.tensor([marks.is_marked(tensor, "flag") for tensor in (*rows, y)])

    x, y = torch.ones(2, 1), torch.ones(1)
    marks.mark(y, "flag")
    for call in (function, torch.compile(function, backend="eager", fullgraph=True)):
        assert call(x, y).tolist() == [True, False, True]
