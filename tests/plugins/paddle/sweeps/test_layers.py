"""Every built-in layer and loss of `paddle.nn`, fed by a projection, against float32."""

import paddle
import pytest
from paddle import nn

from ampbridge import Policy
from ampbridge.backend import round_array
from plugins.paddle.support import long_unless, needs
from plugins.paddle.sweeps.comparing import Fed, distance, in_float32, under
from plugins.paddle.sweeps.layer_cases import CASES, CONTAINERS

POLICIES = [
    Policy(dtype, level=level, arithmetic=arithmetic, loss_scale=256)
    for dtype in ("float16", "bfloat16")
    for level in ("O2", "O1")
    for arithmetic in ("native", "exact")
]
EXCEPTIONS = {"SyncBatchNorm": "The kernel `sync_batch_norm` is not registered"}
"""The layers that cannot run on a CPU in float32 either, with Paddle's reason."""
TIES = {"AdaptiveMaxPool3D", "FractionalMaxPool3D"}
"""In bfloat16, rounding changes which element of a window is the largest, and the gradient goes to that one."""
STEPS = {"float16": 2**-10, "bfloat16": 2**-7}


def test_every_layer_is_covered():
    found = [value for value in vars(nn).values() if isinstance(value, type) and issubclass(value, nn.Layer)]
    assert {layer.__name__ for layer in found} == {
        name for name in CASES.keys() | CONTAINERS if hasattr(nn, name)
    }


def built(name):
    args, shapes, call = CASES[name]
    layer = getattr(nn, name)(*(args() if callable(args) else args))
    return Fed(lambda *inputs: call(layer, *inputs), shapes, layer)


def in_bfloat16(projection, inputs, output):
    """Give a projection the values that a bfloat16 product has, and leave it float32's gradient."""
    x, w, b = (round_array(t.numpy(), "bfloat16") for t in (*inputs, projection.weight, projection.bias))
    return output - output.detach() + paddle.to_tensor(round_array(x @ w + b, "bfloat16"))


@pytest.mark.parametrize(
    "policy",
    [long_unless(policy in POLICIES[:2], policy) for policy in POLICIES],
    ids=lambda policy: f"{policy.dtype}-{policy.level}-{policy.arithmetic}",
)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=needs(f"nn.{name}")) for name in CASES if name not in EXCEPTIONS]
)
def test_a_layer_is_near_float32(name, policy):
    model = built(name)
    true = in_float32(model, model)
    found, step = under(policy, model, model), STEPS[policy.dtype]
    if name in TIES and policy.dtype == "bfloat16":
        assert distance(found[0], true[0]) < 8 * step < distance(found[1], true[1])
        model.projections[0].register_forward_post_hook(in_bfloat16)
        true = in_float32(model, model)
    assert step / 100 < max(distance(*pair) for pair in zip(found, true, strict=True)) < 8 * step


@pytest.mark.parametrize("name", EXCEPTIONS)
def test_an_exception_fails_in_plain_paddle_too(name):
    with pytest.raises(RuntimeError, match=EXCEPTIONS[name]):
        built(name)()
