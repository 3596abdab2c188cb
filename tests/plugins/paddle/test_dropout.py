"""Seeded dropout, against masks that are computed in NumPy as docs/spec.md says."""

import importlib
import math
import threading
from unittest import mock

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn, static
from paddle.distributed.fleet.utils import recompute

import ampbridge_paddle
from ampbridge import AmpError, MixedPrecision, Policy, optim
from ampbridge.backend import host_words
from ampbridge_paddle.private import places, stock_dropout
from ampbridge_paddle.testing import programs
from plugins.paddle.support import MODES, Run, in_modes, long_unless, needs, normal

SEED = 2**40 + 7
ROWS, MAPS, SEQUENCES = normal(3, 5), normal(2, 3, 4, 5), normal(2, 5, 4)


def kept(shape, rate, step=1, site=0, replica=0):
    words = host_words(math.prod(shape), SEED, replica, step, site)
    return words.reshape(shape) >= math.floor(float(np.float32(rate)) * 2**32)


def factors(shape, rate, step=1, site=0):
    return kept(shape, rate, step, site) / (1 - float(np.float32(rate)))


def policy(dtype="float32", **settings):
    return Policy(dtype, seed=SEED, **settings)


def close(found, expected, arithmetic="native"):
    tolerance = 1e-12 if arithmetic == "exact" else 1e-5
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def evaluated(compute, *arrays, model=None, **settings):
    """The result of `compute` in the first forward pass of a seeded run."""
    amp = MixedPrecision(model or nn.Linear(1, 1), optim.SGD(), policy(**settings))
    with amp.autocast():
        return compute(*map(paddle.to_tensor, arrays))


def stepping(mode, compute, model=None, **settings):
    """A run whose weights stay as they are, and whose steps report the results of `compute`."""
    weight = nn.Linear(1, 1)

    def loss_fn(*batch):
        results = compute(*batch)
        return paddle.mean(weight.bias), {str(index): result for index, result in enumerate(results)}

    return Run(mode, [weight, model] if model else weight, loss_fn, policy(**settings), optim.SGD(0.0))


@pytest.mark.parametrize(("mode", "arithmetic"), in_modes(["exact", "native"]))
def test_each_kind_takes_the_next_site_of_the_step(mode, arithmetic):
    def compute(x):
        return [
            nn.Dropout(0.3)(x),
            F.dropout(F.dropout(x, 0.0), 0.5, training=False),
            F.dropout(x, 0.3, mode="downscale_in_infer"),
            F.dropout(x, 0.3, axis=[3, 1]),
            nn.Dropout2D(0.3)(x),
            F.dropout2d(x, 0.3, data_format="NHWC"),
            F.dropout3d(paddle.unsqueeze(x, 2), 0.3),
            F.dropout(x, 1.0),
            nn.AlphaDropout(0.3)(x),
            nn.FeatureAlphaDropout(0.3)(x),
        ]

    def alpha(mask):
        rate, low = float(np.float32(0.3)), -1.6732632423543772 * 1.0507009873554805
        return (np.where(mask, MAPS.astype(float), low) - low * rate) / math.sqrt(
            (1 - rate) * (1 + rate * low**2)
        )

    with programs.entered(mode):
        run = stepping(mode, compute, arithmetic=arithmetic, accumulate=2)
        for step in (1, 2, 3):
            expected = [
                MAPS * factors(MAPS.shape, 0.3, step),
                MAPS,
                MAPS * kept(MAPS.shape, 0.3, step, 1),
                MAPS * factors((1, 3, 1, 5), 0.3, step, 2),
                MAPS * factors((2, 3, 1, 1), 0.3, step, 3),
                MAPS * factors((2, 1, 1, 5), 0.3, step, 4),
                (MAPS * factors((2, 3, 1, 1), 0.3, step, 5))[:, :, None],
                MAPS * 0,
                alpha(kept(MAPS.shape, 0.3, step, 7)),
                alpha(kept((2, 3, 1, 1), 0.3, step, 8)),
            ]
            found = run.step(MAPS)
            for index, value in enumerate(expected):
                close(found[str(index)], value, arithmetic)


@pytest.mark.parametrize("mode", programs.PROGRAM_MODES)
def test_a_program_numbers_channels_last_with_sizes_that_it_learns_late(mode):
    with programs.entered(mode):
        amp = MixedPrecision(nn.Conv2D(3, 3, 1), optim.SGD(), policy())
        x = static.data("x", [None, 3, None, None])
        with amp.autocast():
            results = [F.dropout(x, 0.3), F.dropout2d(x, 0.3)]
        assert {tuple(result.shape) for result in results} == {(-1, 3, -1, -1)}
        static.Executor().run(static.default_startup_program())
        for step, array in enumerate([MAPS, normal(3, 3, 1, 3)], 1):
            plain, channels = static.Executor().run(feed={"x": array}, fetch_list=results)
            last = np.moveaxis(array, 1, -1)
            close(np.moveaxis(plain, 1, -1), last * factors(last.shape, 0.3, step))
            close(channels, array * factors((len(array), 3, 1, 1), 0.3, step, 1))


def test_a_clone_for_testing_drops_nothing_and_takes_no_step():
    with programs.entered("static"):
        model, x = nn.Linear(5, 1), static.data("x", [None, 5])
        amp = MixedPrecision(model, optim.SGD(), policy())

        def loss_fn():
            results = [F.dropout(x, 0.3), F.dropout(x, 0.3, mode="downscale_in_infer")]
            return paddle.mean(model(results[0])), results

        results, executor = amp.step(loss_fn).extras, static.Executor()
        executor.run(static.default_startup_program())
        clone = static.default_main_program().clone(for_test=True)
        close(executor.run(clone, {"x": ROWS}, results), [ROWS, ROWS * 0.7])
        close(executor.run(feed={"x": ROWS}, fetch_list=results)[0], ROWS * factors(ROWS.shape, 0.3))


def test_an_accelerator_computes_the_masks_of_the_host():
    with mock.patch("ampbridge_paddle.dropout.masks.places", is_cpu=lambda _: False, of=places.of):
        close(evaluated(lambda x: F.dropout(x, 0.3), ROWS), ROWS * factors(ROWS.shape, 0.3))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@pytest.mark.parametrize("mode", ["dygraph", "to_static", long_unless(False, "pir")])
def test_attention_numbers_its_weights_in_order_although_heads_look_like_channels(mode):
    with programs.entered(mode):
        layer = nn.MultiHeadAttention(4, 2, 0.3, need_weights=True)

        def compute(x):
            heads = x.reshape([2, 5, 2, 2])
            return layer(x)[1], F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3)

        found = stepping(mode, compute, nn.LayerList([layer, nn.Conv2D(2, 2, 1)])).step(SEQUENCES)
    np.testing.assert_array_equal(found["0"] > 0, kept((2, 2, 5, 5), 0.3))
    heads = SEQUENCES.reshape(2, 5, 2, 2).transpose(0, 2, 1, 3)
    weights = softmax(heads @ heads.swapaxes(2, 3) / math.sqrt(2)) * factors((2, 2, 5, 5), 0.3, site=1)
    close(found["1"], (weights @ heads).transpose(0, 2, 1, 3))


def test_attention_with_dropout_is_kept_from_a_fused_kernel():
    flash = importlib.import_module("paddle.nn.functional.flash_attention")
    expected = evaluated(lambda x: flash.flash_attention(x, x, x, 0.3)[0], MAPS)
    with flash.sdp_kernel(enable_math=False, enable_flash=True, enable_mem_efficient=False):
        close(evaluated(lambda x: flash.flash_attention(x, x, x, 0.3)[0], MAPS), expected)
        close(evaluated(lambda x: F.scaled_dot_product_attention(x, x, x, None, 0.3), MAPS), expected)
    with pytest.raises(AmpError, match="flash_attn_qkvpacked draws its dropout inside a kernel"):
        evaluated(lambda x: F.flash_attn_qkvpacked(x, dropout=0.3), MAPS)


STACKS = {
    "lstm": (nn.LSTM, {"direction": "bidirect"}),
    "gru": (nn.GRU, {"time_major": True}),
    "rnn": (nn.SimpleRNN, {}),
}


@pytest.mark.parametrize(("mode", "name"), [*in_modes(STACKS), ("dygraph", "projected")])
def test_a_stack_equals_its_levels_with_dropout_between_them(mode, name):
    make, settings = STACKS.get(name, (nn.LSTM, {"time_major": True, "proj_size": 2}))
    with programs.entered(mode):
        stack = make(4, 3, 3, dropout=0.3, **settings)

        def compute(x):
            out, last = stack(x)
            return out, last[0] if make is nn.LSTM else last

        run = stepping(mode, compute, stack)
        found = run.step(SEQUENCES)
    stack, x, states = make(4, 3, 3, **settings), paddle.to_tensor(SEQUENCES), []
    for key, parameter in stack.named_parameters():
        parameter.set_value(run.start[f"1.{key}"])
    for site, level in enumerate(stack, -1):
        if site >= 0:
            order = (1, 0, 2) if stack.time_major else (0, 1, 2)
            mask = factors([x.shape[axis] for axis in order], 0.3, site=site).transpose(order)
            x = x * paddle.to_tensor(mask.astype("float32"))
        first = paddle.zeros([5, 2]), paddle.zeros([5, 3])
        x, last = level(x, first if name == "projected" else None)
        states += paddle.utils.flatten(last)[:: 2 if make is nn.LSTM else 1]
    close(found["0"], x)
    close(found["1"], paddle.stack(states))


@pytest.mark.parametrize(
    "make", [lambda: nn.GRU(4, 4, time_major=True), lambda: nn.RNN(nn.GRUCell(4, 4), time_major=True)]
)
def test_sequences_are_numbered_batch_first_after_a_time_first_layer(make):
    layer = make()
    found = evaluated(lambda x: F.dropout(layer(x)[0], 0.3), SEQUENCES, model=layer)
    np.testing.assert_array_equal(found.numpy() != 0, kept((5, 2, 4), 0.3).swapaxes(0, 1))


@pytest.mark.parametrize("mode", MODES)
def test_the_gradient_goes_through_the_mask_and_a_resumed_run_goes_on(mode):
    def started():
        model = nn.Linear(5, 3, bias_attr=False)
        return Run(mode, model, lambda: paddle.mean(F.dropout(model.weight, 0.3)), policy(), optim.SGD(15.0))

    with programs.entered(mode):
        run = started()
        run.step()
        state = run.amp.state_dict()
    with programs.entered(mode):
        run = started()
        run.amp.load_state_dict(state)
        run.step()
        close(-run.moved(), factors([15], 0.3, 1) + factors([15], 0.3, 2))


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recomputed_block_gets_its_masks_again(reentrant, arithmetic):
    def moved(call):
        parts = [nn.Linear(4, 4), *(nn.TransformerEncoderLayer(4, 2, 8, 0.3) for _ in range(3))]

        def outer(x):
            return F.dropout(
                call(parts[2], parts[1](x)) if reentrant else parts[1](x), 0.3
            )  # Only they nest.

        def loss_fn(x):
            return paddle.mean(parts[3](call(outer, parts[0](x))) ** 3)

        run = Run("dygraph", parts, loss_fn, policy(arithmetic=arithmetic))
        return [run.step(SEQUENCES)["loss"] for _ in range(2)], run.moved()

    expected, found = moved(lambda f, x: f(x)), moved(lambda f, x: recompute(f, x, use_reentrant=reentrant))
    close(found[0], expected[0])
    close(found[1], expected[1])


def test_a_block_that_the_model_recomputes_itself_is_refused():
    class Again(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x):
            return F.dropout(x)

        @staticmethod
        def backward(ctx, gradient):
            with paddle.enable_grad():
                return F.dropout(gradient)

    model = nn.Linear(5, 2)
    with pytest.raises(AmpError, match="Dropout ran in the backward pass"):
        Run("dygraph", model, lambda x: Again.apply(model(x)).mean(), policy()).step(ROWS)


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("flow", ["branch", "loop"])
def test_dropout_in_a_programs_branch_or_loop_is_refused(mode, flow):
    def compute(x):
        if flow == "branch":
            return [static.nn.cond(paddle.mean(x) > 0, lambda: F.dropout(x), lambda: x)]
        return static.nn.while_loop(lambda x: paddle.mean(x) > 0, lambda x: [F.dropout(x)], [x])

    with programs.entered(mode), pytest.raises(AmpError, match="inside a program's loop or branch"):
        stepping(mode, compute).step(ROWS)


def test_fit_draws_the_masks_of_each_step():
    seen, network = [], nn.Sequential(nn.Dropout(0.3), nn.Linear(5, 1))
    network[0].register_forward_post_hook(lambda layer, inputs, output: seen.append(output.numpy()))
    model, data = ampbridge_paddle.Model(network), [(paddle.to_tensor(ROWS), paddle.zeros([3, 1]))]
    model.prepare(optim.SGD(), nn.MSELoss(), policy=policy())
    model.fit(data, data, epochs=2, verbose=0)
    close(seen, [ROWS * factors(ROWS.shape, 0.3, 1), ROWS, ROWS * factors(ROWS.shape, 0.3, 2), ROWS])


@needs("nn.functional.dropout1d")  # The same release brought `inplace` and `input`.
def test_dropout_in_place():
    model = nn.Linear(5, 3, bias_attr=False)

    def loss_fn():
        x = model.weight * 1
        F.dropout(input=x, p=0.3, inplace=True)
        return x.sum()

    run = Run("dygraph", model, loss_fn, policy(), optim.SGD(1.0))
    run.step()
    close(-run.moved(), factors([15], 0.3))


def test_other_forms_of_dropout():
    def compute(x):
        fused = paddle.incubate.nn
        return [
            F.dropout(x, paddle.to_tensor([0.3])),
            stock_dropout.FUSED_LAYER(0.3, axis=1)(x),
            fused.FusedDropoutAdd(0.3)(x, x),
        ]

    masks = [factors(ROWS.shape, 0.3), factors([5], 0.3, site=1), factors(ROWS.shape, 0.3, site=2) + 1]
    close(evaluated(compute, ROWS), [ROWS * mask for mask in masks])


@pytest.mark.parametrize("settings", [{"p": 1.5}, {"mode": "both"}, {"axis": 2}])
def test_bad_settings_get_paddles_error(settings):
    with pytest.raises(ValueError, match="should"):
        evaluated(lambda x: F.dropout(x, **settings), ROWS)


def test_dropout_stays_paddles_own_elsewhere():
    def own():
        paddle.seed(3)
        return F.dropout(paddle.to_tensor(MAPS), 0.3).numpy()

    expected, before, found = own(), (F.dropout, nn.MultiHeadAttention.forward), []
    with MixedPrecision(nn.Linear(1, 1), optim.SGD(), Policy("float32")).autocast():
        assert F.dropout is before[0]
        found.append(own())
    with MixedPrecision(nn.Linear(1, 1), optim.SGD(), policy()).autocast():
        thread = threading.Thread(target=lambda: found.append(own()))
        thread.start()
        thread.join()
        paddle.seed(3)
        F.dropout(paddle.to_tensor(MAPS), 0.3)
    found.append(F.dropout(paddle.to_tensor(MAPS), 0.3).numpy())  # The generator has not moved.
    np.testing.assert_array_equal(found, [expected] * 3)
    assert (F.dropout, nn.MultiHeadAttention.forward) == before
