"""Each test fails if a private part of JAX or Flax changes in a way that the plugin would not otherwise notice."""

import functools
import importlib
import inspect
import operator

import equinox  # noqa: F401 - its files are among the sources
import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

from ampbridge import Policy, optim
from ampbridge_jax import Functional
from ampbridge_jax.autocast import context, operations
from ampbridge_jax.private import equations, sources, tracing
from ampbridge_jax.private import nnx as private_nnx


def test_the_relay_has_every_method_that_jax_would_call():
    asked = {name for name in dir(jax.core.Trace) if name.startswith(("process_", "stage_"))}
    assert asked - set(vars(tracing.Relay)) <= {"process_call"}
    assert tracing.is_eager()
    assert not jax.jit(lambda: tracing.is_eager())()


def test_the_primitives_that_hold_jaxprs_have_the_names_and_counts_that_are_read():
    def program(x):
        x = lax.scan(lambda carry, row: (carry + x * row[0] * row[1], None), x, (x[None], x[None]))[0]
        x = lax.cond(x[0] > 0, jnp.sin, jax.checkpoint(jnp.cos), jax.nn.relu(x))
        return lax.while_loop(lambda x: x[0] < 1, lambda x: x + 1, x)

    jaxpr = jax.make_jaxpr(program)(jnp.ones(2))
    assert {"scan", "cond", "while", "remat2", "jit", "custom_jvp_call"} <= operations.summary(
        jaxpr
    ).names & set(context._HANDLERS)
    (scan,) = (equation for equation in jaxpr.eqns if equation.primitive.name == "scan")
    assert equations.scan_counts(scan.params) == (1, 1)


@pytest.mark.parametrize("file", sources._KINDS)
def test_the_functions_of_each_kind_are_where_they_are_sought(file):
    module = importlib.import_module(file.removesuffix(".py").replace("/", "."))
    optional = {"_softmax", "_softmax_deprecated", "_softmax_jvp"}
    for name in sources._KINDS[file].keys() - optional:
        assert callable(operator.attrgetter(name)(module))


def test_an_equation_knows_the_function_that_made_it_and_no_earlier_caller():
    inner = jax.jit(lambda x: x * 2)
    jaxpr = jax.make_jaxpr(lambda x: inner(jax.nn.softmax(x)))(jnp.ones(2))
    kinds = [sources.kind_of(equations.callers(equation)()) for equation in jaxpr.eqns]
    assert (set(kinds[:-1]), kinds[-1]) == ({"softmax"}, None)


@pytest.mark.parametrize("name", sources.ATTENTION_MODULES.values())
def test_attention_gets_its_weights_from_a_function_that_can_be_replaced(name):
    module = importlib.import_module(name)
    assert sources.ATTENTION_WEIGHTS in module.dot_product_attention.__code__.co_names
    arguments = inspect.signature(getattr(module, sources.ATTENTION_WEIGHTS)).parameters
    assert {"deterministic", "dropout_rate", "broadcast_dropout"} <= set(arguments)


def test_nnx_objects_can_be_made_writable_under_a_trace():
    layer = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    assert {name for name in vars(layer) if name.startswith("_")} == set(private_nnx.BOOKKEEPING)

    def write():
        with private_nnx.writable([layer, layer.mean]):
            layer.mean.set_raw_value(7)
            layer.momentum = 0.5
        with pytest.raises(Exception, match="trace level"):
            layer.mean.set_raw_value(8)

    jax.eval_shape(write)
    private_nnx.put(layer.var, 9)
    layer.var.set_metadata(trainable=False)
    assert (layer.mean.get_raw_value(), layer.var.get_raw_value(), layer.momentum) == (7, 9, 0.5)
    assert private_nnx.metadata(layer.var)["trainable"] is False


@pytest.mark.parametrize("call", [jax.pure_callback, jax.experimental.io_callback])
@pytest.mark.parametrize("is_jitted", [False, True])
def test_a_callback_takes_and_gives_float32_under_exact(call, is_jitted):
    seen, amp = [], Functional(optim.SGD(), Policy("float16", arithmetic="exact"))

    def on_host(x):
        seen.append(x.dtype)
        return np.sin(np.float64(x))

    def function(params):
        x = jax.lax.stop_gradient(params["w"]) * 2
        return [call(on_host, jax.ShapeDtypeStruct((), dtype), x) for dtype in (x.dtype, np.float32)]

    apply = functools.partial(amp.apply, function=function)
    results = (jax.jit(apply) if is_jitted else apply)(amp.init({"w": jnp.float32(1)}))
    assert [float(result) for result in results] == [float(np.float32(np.sin(2)))] * 2
    assert seen == [np.float32] * 2
