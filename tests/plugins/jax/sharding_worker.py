"""`sharding_worker.py FOLDER CASE...` trains on two CPU devices, and writes what it saw to FOLDER/seen.json.

JAX fixes its devices when it starts, so this needs a process of its own. A case is a list of words, such as
"jit data auto optax". See `Case`.
"""

import contextlib
import functools
import json
import os
import re
import sys
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from ampbridge import DynamicScale, MixedPrecision, Policy, optim
from ampbridge_jax import Functional

FOLDER = Path(sys.argv[1])
BATCH, LENGTH, WIDTH, HIDDEN, WORDS = 4, 5, 8, 12, 7
WINDOWS, OVERFLOWING, SCALE = 4, 1, 256.0
SPLIT = {"up.kernel": P(None, "x"), "up.bias": P("x"), "down.kernel": P("x", None)}
COMPILATIONS = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **facts: event.endswith("backend_compile_duration") and COMPILATIONS.append(facts)
)


class Case:
    """Its words are eager, jit or functional; what is sharded: data, model, both or neither; and options."""

    def __init__(self, text):
        self.words = words = set(text.split())
        kind = AxisType.Explicit if "explicit" in words else AxisType.Auto
        self.mesh = None if "neither" in words else jax.make_mesh((2,), ("x",), (kind,))
        self.rows = P("x") if words & {"data", "both"} else P()
        self.policy = Policy(
            "bfloat16" if "bfloat16" in words else "float16",
            level="O2" if "O2" in words else "O1",
            arithmetic="exact" if "exact" in words else "native",
            loss_scale=DynamicScale(SCALE),
            clip_norm=1.0,
            accumulate=2 if "window" in words else 1,
            ema_decay=0.5 if "window" in words else None,
            reduce_in_half="in_half" in words,
            seed=1 if "seed" in words else None,
            fp8=next(iter(words & {"tensorwise", "rowwise", "mx"}), None),
        )

    def put(self, array, spec):
        return jax.device_put(array, self.mesh and NamedSharding(self.mesh, spec))

    def model(self):
        model = Net(self)
        for place, (path, variable) in enumerate(nnx.to_flat_state(nnx.state(model, nnx.Param))):
            spec = SPLIT.get(".".join(path), P()) if self.words & {"model", "both"} else P()
            values = np.random.default_rng(place).normal(0, 0.3, variable.shape).astype("float32")
            functools.reduce(getattr, path, model).set_raw_value(self.put(values, spec))
        return model

    def optimizer(self, model):
        if self.words & {"optax", "nnx.Optimizer"}:
            rule = optax.sgd(0.1, momentum=0.9)
            return rule if "optax" in self.words else nnx.Optimizer(model, rule, wrt=nnx.Param)
        return optim.SGD(0.1, momentum=0.9)

    def batches(self):
        """One value of one batch overflows, and lies on the second device however the work is shared."""
        rng = np.random.default_rng(0)
        for place in range(WINDOWS * self.policy.accumulate):
            pull = np.zeros((BATCH, LENGTH, HIDDEN), "float32")
            if place == OVERFLOWING * self.policy.accumulate:
                pull[-1, -1, -1] = 2.0**121 if "bfloat16" in self.words else 2.0**20
            ids = rng.integers(WORDS, size=(BATCH, LENGTH), dtype="int32")
            target = rng.normal(size=(BATCH, LENGTH, WIDTH)).astype("float32")
            yield [self.put(array, self.rows) for array in (ids, target, pull)]


class Net(nnx.Module):
    def __init__(self, case):
        zeros = {"rngs": nnx.Rngs(0), "kernel_init": lambda _, shape, dtype: np.zeros(shape, dtype)}
        self.words, self.places = nnx.Param(np.zeros((WORDS, WIDTH))), nnx.Param(np.zeros((LENGTH, WIDTH)))
        self.conv, self.norm = nnx.Conv(WIDTH, WIDTH, 3, **zeros), nnx.BatchNorm(WIDTH, rngs=nnx.Rngs(0))
        self.up, self.down = nnx.Linear(WIDTH, HIDDEN, **zeros), nnx.Linear(HIDDEN, WIDTH, **zeros)
        self.dropout = nnx.Dropout(0.25, rngs=nnx.Rngs(0)) if "seed" in case.words else None
        self.case = case

    def __call__(self, ids, target, pull):
        case = self.case
        rows = NamedSharding(case.mesh, case.rows) if "explicit" in case.words else None
        x = self.words[...].at[ids].get(out_sharding=rows) + self.places[...]
        x = self.norm(self.conv(x))
        x = x if self.dropout is None else self.dropout(x)
        hidden = self.up(x)
        if "shard_map" in case.words:
            is_split = "model" in case.words

            def project(hidden, kernel, bias):
                y = jax.nn.gelu(hidden) @ kernel
                return (jax.lax.psum(y, "x") if is_split else y) + bias

            specs = (P(None, None, "x"), P("x", None), P()) if is_split else (case.rows, P(), P())
            if case.mesh is not None:
                project = jax.shard_map(project, mesh=case.mesh, in_specs=specs, out_specs=case.rows)
            y = project(hidden, self.down.kernel[...], self.down.bias[...])
        else:
            y = self.down(jax.nn.gelu(hidden), out_sharding=rows)
        return jnp.mean(jnp.square(y - target)) + jnp.sum(hidden * pull)


class InPlace:
    def __init__(self, case):
        self._model = model = case.model()
        self._amp = amp = MixedPrecision(model, case.optimizer(model), case.policy)
        self.step = amp.compile(lambda *batch: model(*batch), "jit" if "jit" in case.words else "eager")
        self.save, self.load = amp.save, amp.load
        if "resharded" in case.words:
            self._take_a_step_and_undo_it_under_other_shardings(case)

    def _take_a_step_and_undo_it_under_other_shardings(self, case):
        kernel = self._model.up.kernel
        wanted = kernel[...].sharding
        self.save(FOLDER / "start.safetensors")
        kernel.set_raw_value(case.put(kernel[...], P("x", None)))
        self.step(*next(case.batches()))
        self.load(FOLDER / "start.safetensors")
        kernel.set_raw_value(jax.device_put(kernel[...], wanted))
        reductions()

    def arrays(self):
        return {key: cell.get() for key, cell in self._amp.model_state.backend.all_cells().items()}


class Pure:
    def __init__(self, case):
        graph, params, rest = nnx.split(case.model(), nnx.Param, ...)
        self._amp = amp = Functional(case.optimizer(None), case.policy)
        init = jax.jit(amp.init) if "jit_init" in case.words else amp.init
        self._state = init(params, model_state=rest)

        def loss_fn(params, rest, *batch):
            model = nnx.merge(graph, params, rest, copy=True)
            return model(*batch), nnx.state(model, nnx.Not(nnx.Param))

        def train(state, *batch):
            return amp.step(state, loss_fn, *batch)

        self._train = jax.jit(train, donate_argnums=0)

    def step(self, *batch):
        self._state, report = self._train(self._state, *batch)
        return report

    def save(self, path):
        self._amp.save(self._state, path)

    def load(self, path):
        self._state = self._amp.load(self._state, path)

    def arrays(self):
        return self._state.arrays


def copies(array):
    return [np.array(shard.data) for shard in array.addressable_shards]


def snapshot(trainer):
    """The floating-point state, and the shape of the part of it that each device holds."""
    arrays = {key: x for key, x in trainer.arrays().items() if x.dtype == "float32" and "copy/" not in key}
    parts = {key: [shard.data.shape for shard in x.addressable_shards] for key, x in arrays.items()}
    return {key: np.array(x) for key, x in arrays.items()}, parts


def reductions():
    """The type and the shape of each value that the dumped step sums across the devices."""
    found = []
    for path in FOLDER.glob("module_*after_spmd-partitioning*.txt"):
        for types in re.findall(r"= (.*?) (?:all-reduce|reduce-scatter)\(", path.read_text()):
            pairs = re.findall(r"(\w+)\[([\d,]*)\]", types)
            found += [(dtype, tuple(map(int, re.findall(r"\d+", shape)))) for dtype, shape in pairs]
        path.unlink()
    return found


def train(text):
    """The last window is taken twice, with a load between."""
    case = Case(text)
    with jax.set_mesh(case.mesh) if "set_mesh" in case.words else contextlib.nullcontext():
        trainer = (Pure if "functional" in case.words else InPlace)(case)
        seen = {"states": [snapshot(trainer)], "skipped": [], "scales": [], "losses": [], "compilations": []}
        batches, size = list(case.batches()), case.policy.accumulate
        for window in (*range(WINDOWS), WINDOWS - 1):
            if window == WINDOWS - 1:
                (trainer.save if len(seen["losses"]) == window else trainer.load)(
                    FOLDER / "state.safetensors"
                )
            before = len(COMPILATIONS)
            report = [trainer.step(*batch) for batch in batches[window * size : (window + 1) * size]][-1]
            seen["compilations"].append([facts.get("fun_name") for facts in COMPILATIONS[before:]])
            seen["skipped"].append([bool(flag) for flag in copies(report.skipped)])
            seen["scales"].append([float(scale) for scale in copies(report.scale)])
            seen["losses"].append(float(report.loss))
            seen["states"].append(snapshot(trainer))
    return seen | {"reductions": reductions()}


if __name__ == "__main__":
    # The dump is of the program as it leaves the partitioner. A later pass of the CPU's widens half collectives.
    dump = f"--xla_dump_to={FOLDER} --xla_dump_hlo_pass_re=spmd-partitioning --xla_dump_hlo_as_text"
    os.environ["XLA_FLAGS"] = (
        f"{os.environ.get('XLA_FLAGS', '')} {dump} --xla_dump_hlo_module_re=jit_(_pure|train)"
    )
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    results = {}
    for text in sys.argv[2:]:
        try:
            results[text] = train(text)
        except Exception:
            results[text] = traceback.format_exc()
    (FOLDER / "seen.json").write_text(json.dumps(results, default=np.ndarray.tolist))
