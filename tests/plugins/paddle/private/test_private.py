"""Each private behaviour of Paddle that the plugin rests on, so that a new version names what it broke."""

import numpy as np
import paddle
import pytest
from paddle import nn, static

from ampbridge import MixedPrecision, Policy, optim
from ampbridge_paddle.private import (
    eager,
    guards,
    ir,
    operators,
    optimizers,
    own_amp,
    partial_gradients,
    places,
    tracing,
)
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.testing import programs


@pytest.fixture(params=programs.PROGRAM_MODES)
def program_mode(request):
    with programs.entered(request.param):
        yield request.param


def spy(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(k) or original(*a, **k))
    return calls


def test_functions_look_their_operators_up_on_every_call(monkeypatch):
    calls, x = spy(monkeypatch, operators.OPERATOR_MODULES[0], "matmul"), paddle.ones([1, 1])
    paddle.matmul(x, x)
    p.matmul(x, x)
    assert len(calls) == 1


def test_convolution_layers_go_through_one_function(monkeypatch):
    assert paddle.nn.functional.conv._conv_nd is operators.CONVOLUTION
    calls = spy(monkeypatch, paddle.nn.functional.conv, "_conv_nd")
    nn.Conv2D(1, 1, 1)(paddle.ones([1, 1, 1, 1]))
    assert len(calls) == 1


def test_the_legacy_ir_appends_through_its_block(monkeypatch):
    with programs.entered("static"):
        assert operators.in_legacy_ir()
        x, calls = static.data("x", [1, 1]), spy(monkeypatch, operators.Block, "append_op")
        ir.set_dtype(y := x @ x, "float64")
        p.exp(x)
        assert [call["type"] for call in calls] == ["matmul_v2"]
        assert p.dtype_of(y) == "float64"


def test_a_clone_for_testing_of_the_legacy_ir_trains_nothing():
    with programs.entered("static"):
        model = nn.Linear(1, 1)
        amp = MixedPrecision(model, optim.SGD(0.1), Policy("bfloat16"))
        report = amp.step(lambda x: paddle.mean(model(x)), static.data("x", [1, 1]))
        executor, clone = static.Executor(), static.default_main_program().clone(for_test=True)
        executor.run(static.default_startup_program())
        losses = [executor.run(clone, {"x": np.ones((1, 1), "float32")}, [report.loss])[0] for _ in range(2)]
        assert losses[0] == losses[1]
        assert amp.state_dict()["counter/updates"] == 0


@pytest.mark.parametrize("name", operators.DTYPES)
def test_type_names(name):
    assert {
        operators.type_name(t) for t in (name, operators.DTYPES[name], operators.LEGACY_DTYPES[name])
    } == {name}


def test_state_is_shared_between_programs_by_name(program_mode):
    state = ir.create_state("count", (), "float32", 2)
    assert ir.scope_array("count") is None
    static.Executor().run(static.default_startup_program())
    assert (ir.state_name(state), ir.state_name(p.exp(state))) == ("count", None)
    assert ir.program_of(state) is static.default_main_program()
    assert ir.is_at_top_level(state)
    read = programs.function(lambda: {"count": ir.declare(state, "count")})
    assert read()["count"] == 2
    ir.set_scope_array("count", np.array(5, "float32"))
    assert read()["count"] == 5


def test_the_executor_calls_back_before_each_run(program_mode):
    lr, values = ir.create_learning_rate(0), iter([1.0, 2.0])
    static.Executor().run(static.default_startup_program())

    def build():
        ir.before_each_run(lr, lambda: next(values))
        return {"lr": lr}

    run = programs.function(build)
    assert [run()["lr"] for _ in range(2)] == [1, 2]


def test_an_unused_parameter_has_no_gradient(program_mode):
    layer = nn.Linear(1, 1)
    found = ir.gradients(paddle.mean(layer.weight), [layer.weight, layer.bias])
    assert [gradient is None for gradient in found] == [False, True]


def test_to_static_meets_eager_tensors_as_state():
    layer, other, seen = nn.Linear(1, 1), paddle.ones([1]), []

    @paddle.jit.not_to_static
    def look(x):
        seen.append(
            tracing.in_to_static() and [tracing.is_parameter(tracing.traced(t)) for t in (layer.bias, other)]
        )
        return x + 1

    with tracing.without_passes():
        assert not any(paddle.get_flags("FLAGS_enable_cse_in_dy2st").values())
        function = paddle.jit.to_static(look, full_graph=True)
        function(other)
    assert isinstance(function, operators.STATIC_FUNCTION)
    tracing.call_undecorated(function, other)
    assert seen == [[True, False], False]
    assert not tracing.in_sot()


def test_gradients_are_taken_and_given_without_being_lost():
    layer, gradient = nn.Embedding(3, 1, sparse=True), paddle.full([3, 1], 7.0)
    layer(paddle.to_tensor([0, 0])).sum().backward()
    assert eager.take_gradient(layer.weight).tolist() == [[2], [0], [0]]
    eager.give_gradient(layer.weight, gradient)
    assert eager.take_gradient(layer.weight).tolist() == gradient.tolist() == [[7]] * 3
    assert layer.weight.grad is None


def test_a_layers_own_tensors_and_children():
    shared = nn.Linear(1, 1, bias_attr=False)
    shared.register_buffer("kept", paddle.ones([1]))
    shared.register_buffer("scratch", paddle.ones([1]), persistable=False)
    eager.rebind_buffer(shared, "kept", paddle.zeros([1]))
    eager.set_storage(shared.weight, paddle.ones([1, 1], "float64"))
    assert list(eager.children(nn.Sequential(shared, shared))) == ["0", "1"]
    assert {name: p.dtype_of(t) for name, t in eager.own_parameters(shared).items()} == {"weight": "float64"}
    assert {name: t.item() for name, t in eager.own_buffers(shared).items()} == {"kept": 0}
    assert eager.is_built(shared.weight)
    assert isinstance(shared.weight, operators.PARAMETER_TYPES)


def test_an_optimizers_groups_state_and_learning_rate():
    layer = nn.Linear(1, 1, nn.initializer.Constant(1), False)
    optimizer = paddle.optimizer.Momentum(0.5, parameters=[{"params": layer.parameters(), "momentum": 0.1}])
    ((parameters, settings),) = optimizers.optimizer_groups(optimizer)
    assert (settings["momentum"], optimizers.learning_rate_of(optimizer)) == (0.1, 0.5)
    assert not optimizers.optimizer_clips(optimizer)
    optimizers.create_accumulators(optimizer, parameters, settings)
    velocity = optimizers.accumulators(optimizer)["velocity"][layer.weight.name]
    eager.give_gradient(layer.weight, paddle.ones([1, 1]))
    with optimizers.using_learning_rate(optimizer, paddle.full([], 0.25)):
        optimizer.step()
    assert (layer.weight.item(), velocity.item(), optimizer.get_lr()) == (0.75, 1, 0.5)


def test_chunks_are_on_the_tensors_own_memory():
    x = paddle.zeros([2, 3])
    first, last = eager.chunks_of(x, 4)
    operators.raw.scale_(eager.slice_of(last, 0, 1), 1.0, 7.0, True)
    assert (first.shape, last.shape, x.tolist()) == ([4], [2], [[0, 0, 0], [0, 7, 0]])


@pytest.mark.filterwarnings("ignore:The program will return to single-card")
def test_a_wrappers_layer_and_its_flag():
    layer = nn.Linear(1, 1)
    wrapper = paddle.DataParallel(layer)
    with wrapper.no_sync():
        without_sync = dict(vars(wrapper))
    eager.set_gradient_sync(wrapper, False)
    assert vars(wrapper) == without_sync
    assert eager.wrapped_layer(wrapper) is layer


def test_every_auto_cast_runs_one_generator():
    assert paddle.amp.auto_cast(enable=False).func is guards.GUARD
    assert guards.GUARD.__kwdefaults__ is None
    assert list(guards.settings(False)) == [
        "enable",
        "custom_white_list",
        "custom_black_list",
        "level",
        "dtype",
        "use_promote",
    ]


def test_hooks_are_numbered_and_the_graph_can_be_walked():
    layer = nn.Linear(1, 1)
    layer.bias.register_hook(lambda gradient: gradient)
    assert [eager.has_had_hooks(t) for t in layer.parameters() * 2] == [False, True] * 2
    assert [t.name for t in eager.reached_by((layer.bias * 2).sum(), layer.parameters())] == [layer.bias.name]


def test_a_write_through_a_view_changes_the_version():
    x = paddle.zeros([2, 3])
    before, view = eager.content_version(x), eager.detached(x)[1]
    view.zero_()
    assert eager.content_version(x) != before
    assert [eager.shares_memory(t, x) for t in (view, x + 0)] == [True, False]


@pytest.mark.parametrize("call", [lambda o: o.step(), lambda o: o.minimize(paddle.ones([]))])
def test_step_and_minimize_go_through_one_method(monkeypatch, call):
    layer, seen = nn.Linear(1, 1), []
    layer.bias.sum().backward()
    monkeypatch.setattr(
        *optimizers.UPDATE, lambda _, *a, **k: seen.extend(optimizers.parameters_to_update(*a, **k))
    )
    call(paddle.optimizer.Adam(parameters=layer.parameters()))
    assert [t.name for t in seen] == [layer.bias.name]


def test_a_parameters_settings_and_its_first_state():
    attributes = paddle.ParamAttr(
        learning_rate=0.5, regularizer=paddle.regularizer.L1Decay(0.25), need_clip=False
    )
    layer = nn.Linear(1, 1, attributes)
    assert optimizers.raw_settings(layer.weight) == (0.5, paddle.regularizer.L1Decay, 0.25, False)
    optimizer = paddle.optimizer.Adamax(beta1=0.5, parameters=layer.parameters())
    first = {kind: t.tolist() for kind, t in optimizers.first_accumulators(optimizer, [2], None).items()}
    assert first == {"moment": [0, 0], "inf_norm": [0, 0], "beta1_pow_acc": [0.5]}
    assert not optimizers.accumulators(optimizer)


def test_an_operand_that_was_saved_can_be_freed_and_filled_again():
    x = paddle.ones([1, 1])
    x.stop_gradient = False
    y, five = paddle.matmul(copy := x * 1, copy), paddle.full([1, 1], 5.0)
    eager.free_storage(eager.detached(copy))
    assert not eager.is_built(copy)
    eager.set_storage(eager.detached(copy), five)
    assert paddle.grad(y, x)[0].item() == 10


@pytest.mark.parametrize("left_out", [False, True])
def test_a_pylayer_can_tell_which_gradients_are_wanted(monkeypatch, left_out):
    class Sum(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx, *terms):
            return paddle.add_n(list(terms))

        @staticmethod
        def backward(ctx, gradient):
            seen.extend(map(partial_gradients.is_needed, terms))
            return tuple(gradient if needed else None for needed in seen)

    monkeypatch.setattr(*partial_gradients.ENTRY, partial_gradients.noting_inputs)
    (x, other), seen = nn.Linear(1, 1).parameters(), []
    terms = [x.sum() * 2, other.sum(), x.sum() * 3]
    (found,) = paddle.grad(Sum.apply(*terms), x, no_grad_vars=terms[2:] if left_out else None)
    assert (seen, found.item()) == ([True, False, not left_out], 2 if left_out else 5)


def test_auto_cast_sets_a_level_a_dtype_and_two_lists():
    assert own_amp.current() == own_amp.OFF
    with programs.entered("pir"), paddle.amp.auto_cast(dtype="bfloat16"):
        assert own_amp.current() == own_amp.casting_to("bfloat16")
        assert own_amp.lists() == (own_amp.WHITE_LIST, own_amp.BLACK_LIST)


def test_a_places_kernels_are_listed():
    place = places.of(paddle.ones([1]))
    assert [places.has_kernel(place, name) for name in ("fused_adam", "flash_attn")] == [True, False]


def test_gradients_that_share_memory_are_parted():
    x = paddle.arange(6.0)
    given = [x, None, eager.slice_of(x, 2, 4), paddle.ones([2])]
    found = eager.made_disjoint(given)
    assert [a is b for a, b in zip(found, given, strict=True)] == [True, True, False, True]
    assert (found[2].tolist(), eager.shares_memory(found[2], x)) == ([2, 3], False)
