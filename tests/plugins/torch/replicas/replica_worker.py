"""One of two replicas: `torchrun --nproc-per-node 2 replica_worker.py ddp|fsdp FOLDER`."""

import datetime
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import replica_scenarios as shared
from ampbridge import AmpError, MixedPrecision, Policy, optim
from ampbridge_torch.devices import default_device
from ampbridge_torch.testing.kit import TorchKit
from torch_masks import assert_masked_by, factors, seeded

FSDP_SERVES_CPUS = hasattr(torch.cpu.Stream, "record_event")
"""An old FSDP2 is for GPUs only. On a CPU it needs `supply_what_fsdp_lacks`, and cannot gather a second time."""


def supply_what_fsdp_lacks():
    torch.cpu.Stream.record_event = lambda self: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda self, event: None
    add_up = dist.reduce_scatter_tensor

    def reduce_scatter(output, input, op, group):
        """Such a release's gloo gives the sum when it is asked for the mean."""
        add_up(output, input, group=group)
        output /= group.size() if op == dist.ReduceOp.AVG else 1

    dist.reduce_scatter_tensor = reduce_scatter


def sharded(model, **settings):
    if not FSDP_SERVES_CPUS:
        settings["reshard_after_forward"] = False
    mesh = init_device_mesh(default_device().type, (2,))
    for child in model.children():
        fully_shard(child, mesh=mesh, **settings)
    return fully_shard(model, mesh=mesh, **settings)


class Weights(nn.Module):
    """FSDP2 gathers weights only in a forward pass, and cannot shard a scalar."""

    def __init__(self, values):
        super().__init__()
        self.shapes = {name: value.shape for name, value in values.items()}
        for name, value in values.items():
            self.register_parameter(name, nn.Parameter(torch.atleast_1d(torch.tensor(value))))

    def forward(self, name):
        return getattr(self, name).reshape(self.shapes[name]).clone()


class Sums(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.ones(shape)))

    def forward(self, slope):
        return sum((p * slope[: p.shape[1]]).sum() for p in self.parameters())


class WrappingKit(TorchKit):
    def __init__(self, wrap):
        super().__init__("eager")
        self.wrap = wrap

    def weights(self, values, frozen=()):
        return self.wrap(Weights(values))

    def weight(self, model, name):
        return model(name)

    def network(self, state):
        return self.wrap(super().network(state))


def stack():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(600, 600), nn.LayerNorm(600), nn.Linear(600, 600), nn.Linear(600, 1))


def steps(model, policy, count, rank, **settings):
    amp = MixedPrecision(model, optim.AdamW(1e-3), policy)
    step = amp.compile(lambda x: model(x).square().mean(), **{"mode": "eager", **settings})
    inputs = torch.randn(count, 2, 4, 600, generator=torch.Generator().manual_seed(1))[:, rank]
    reports = [step(x) for x in inputs]
    assert reports[-1].applied
    return amp, float(reports[-1].grad_norm)


def ddp_reduces_once_a_window_while_the_backward_pass_runs(harness, rank, folder):
    for every, reductions in (("window", 3), ("step", 12)):
        model, events = DDP(stack(), bucket_cap_mb=1), []

        def counting(events, bucket):
            events.append("last" if bucket.is_last() else "early")
            return allreduce_hook(None, bucket)

        model.register_comm_hook(events, counting)
        model.module[0].register_full_backward_pre_hook(
            lambda *_, events=events: events.append("first layer")
        )
        steps(model, Policy("bfloat16", level="O2", accumulate=4, reduce_every=every), 12, rank)
        assert events.count("last") == reductions
        assert events[-events[::-1].index("first layer") - 2] == "early"


def fsdp_reduces_once_a_window_and_shards_its_state(harness, rank, folder):
    for every, reductions in (("window", 2 * 4), ("step", 8 * 4)):
        with torch.profiler.profile() as profile:
            amp, _ = steps(sharded(stack()), Policy("bfloat16", accumulate=4, reduce_every=every), 8, rank)
        assert (
            sum("reduce_scatter" in e.name and e.name.startswith("c10d") for e in profile.events())
            == reductions
        )
    assert amp.master_weights()["0.weight"].shape == (600, 600)


def other_ways_to_wrap_and_run_agree(harness, rank, folder):
    policy = Policy("float16", level="O2", loss_scale=64, accumulate=2)
    half_wire = Policy("float16", level="O2", loss_scale=64, accumulate=2, reduce_in_half=True)
    inner = DDP(stack())
    norms = [
        steps(DDP(stack()), policy, 4, rank)[1],
        steps(DDP(stack(), find_unused_parameters=True, gradient_as_bucket_view=True), policy, 4, rank)[1],
        steps(DDP(stack()), policy, 4, rank, mode="compile", backend="aot_eager")[1],
        steps(inner.module, policy, 4, rank)[1],
        steps(sharded(stack()), policy, 4, rank)[1],
        steps(sharded(stack(), mp_policy=MixedPrecisionPolicy(torch.float16)), policy, 4, rank)[1],
        steps(DDP(stack()), half_wire, 4, rank)[1],
    ]
    assert norms[1:5] == pytest.approx([norms[0]] * 4, rel=1e-5)
    assert norms[5:] == pytest.approx([norms[0]] * 2, rel=5e-3)
    assert norms[6] != norms[0]
    return norms


def _follows_changes(wrap, rank, changes):
    """Two replicas with half of each batch end where one process with all of it does."""
    data, results = torch.randn(len(changes), 2, 2, 4, 8, generator=torch.Generator().manual_seed(1)), []
    for wrapper in (wrap, None):
        torch.manual_seed(0)
        inner = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8), nn.Linear(8, 2))
        model = wrapper(inner) if wrapper else inner
        amp = MixedPrecision(model, optim.SGD(0.1, momentum=0.9), Policy("float32", accumulate=2))
        for change, window in zip(changes, data, strict=True):
            for index, batch in enumerate(window):
                torch.manual_seed(rank if wrapper else 0)
                if index == 1 and change is not None:
                    change(inner)
                amp.step(lambda x, model=model: model(x).square().mean(), batch[rank] if wrapper else batch)
        results.append(amp.master_weights())
    torch.testing.assert_close(*results)


FREEZINGS = [None, lambda m: m[1].requires_grad_(False), None, lambda m: m.requires_grad_(True), None]


def ddp_follows_a_model_that_changes(harness, rank, folder):
    _follows_changes(DDP, rank, [*FREEZINGS, lambda m: m.__setitem__(2, nn.Linear(8, 3)), None])


def fsdp_follows_freezing_and_unfreezing(harness, rank, folder):
    _follows_changes(sharded, rank, FREEZINGS)


def _draws_its_own_masks(wrap, rank, **settings):
    model = wrap(nn.Sequential(nn.Linear(4, 64), nn.Dropout()))
    amp = seeded(model, "bfloat16", "native", accumulate=2)
    step = amp.compile(lambda x: ((y := model(x)).sum(), y), **settings)
    for number in (1, 2, 3):
        assert_masked_by(step(torch.ones(4)).extras, factors((64,), 0.5, step=number, replica=rank))


def ddp_replicas_draw_their_own_seeded_masks(harness, rank, folder):
    _draws_its_own_masks(DDP, rank, mode="eager")
    _draws_its_own_masks(DDP, rank, backend="aot_eager")


def fsdp_replicas_draw_their_own_seeded_masks(harness, rank, folder):
    _draws_its_own_masks(sharded, rank, mode="eager")


def _rounds_as_one_process_does(wrap, rank, folder):
    """The gradients are whole numbers, so that their mean is the same however it is taken."""
    shapes = {"odd": (5, 3), "one row": (1, 4), "pages": (601, 500)}

    def run(wrapper, rounding, arithmetic, resumes):
        names = list(shapes)[: 3 if arithmetic == "native" else 2]
        policy = Policy(
            "bfloat16",
            level="O2",
            master_weights=False,
            rounding=rounding,
            arithmetic=arithmetic,
            accumulate=2,
            ema_decay=0.5,
        )
        inputs = torch.randint(-4, 5, (4, 2, 500), generator=torch.Generator().manual_seed(1)).float()
        for number, batch in enumerate(inputs):
            if number == 0 or (number == 2 and resumes):
                model = Sums({name: shapes[name] for name in names})
                model = wrapper(model) if wrapper else model
                amp = MixedPrecision(model, optim.AdamW(1e-3, variant="keras", moments="bfloat16"), policy)
                step = amp.compile(model, "eager")
                if number:
                    amp.load(folder / "rounded")
            step(batch[rank] if wrapper else batch.mean(0))
            if number == 1 and resumes:
                amp.save(folder / "rounded")
                dist.barrier()
        kept = ("weight/", "optimizer0/", "compensation/")
        return {key: value for key, value in amp.state_dict().items() if key.startswith(kept)}

    for case in (("stochastic", "native"), ("kahan", "native"), ("stochastic", "exact")):
        alone = run(None, *case, False)
        assert len(set(alone["weight/odd"].flat)) > 1 or case[0] == "kahan"
        torch.testing.assert_close(run(wrap, *case, True), alone, rtol=0, atol=0)


def ddp_replicas_round_as_one_process_does(harness, rank, folder):
    _rounds_as_one_process_does(DDP, rank, folder)


def fsdp_shards_round_as_one_process_does(harness, rank, folder):
    _rounds_as_one_process_does(sharded, rank, folder)


def fsdp_follows_fp8_and_its_list(harness, rank, folder):
    def loss(wrap, **settings):
        torch.manual_seed(0)
        model = wrap(nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, 0.0)))
        amp = MixedPrecision(model, optim.SGD(), Policy("bfloat16", level="O2", fp8="mx", **settings))
        return float(amp.step(lambda: model(torch.randn(4, 2, 8))[..., 0].float().sum()).loss)

    found = [
        loss(wrap, half_layers=listed) for listed in ((), "*.out_proj") for wrap in (sharded, lambda m: m)
    ]
    assert found[0] == found[1] != found[2] == found[3]


def wrapping_after_set_up_is_refused(harness, rank, folder):
    model = stack()
    amp = MixedPrecision(model, optim.SGD(), Policy("bfloat16"))
    wrapped = DDP(model)
    with pytest.raises(AmpError, match="Wrap it first"):
        amp.step(lambda: wrapped(torch.ones(600)).sum())


def the_survivor_gets_the_engines_error(harness, rank, folder):
    run = harness.dictated(Policy("float16", loss_scale=8))
    run.step(1)
    run.amp.save(folder / "last")
    if rank == 0:
        with pytest.raises(RuntimeError, match="(?i)connection|timed out"):
            run.step(1)


ENGINES = {
    "ddp": (
        DDP,
        [
            ddp_reduces_once_a_window_while_the_backward_pass_runs,
            other_ways_to_wrap_and_run_agree,
            ddp_follows_a_model_that_changes,
            ddp_replicas_draw_their_own_seeded_masks,
            ddp_replicas_round_as_one_process_does,
            wrapping_after_set_up_is_refused,
        ],
    ),
    "fsdp": (
        sharded,
        [
            fsdp_reduces_once_a_window_and_shards_its_state,
            fsdp_follows_freezing_and_unfreezing,
            fsdp_replicas_draw_their_own_seeded_masks,
            fsdp_shards_round_as_one_process_does,
            fsdp_follows_fp8_and_its_list,
        ],
    ),
}


def scenarios_for(engine):
    own = [*ENGINES[engine][1], the_survivor_gets_the_engines_error]
    scenarios = shared.SCENARIOS | {play.__name__: play for play in own}
    if engine == "fsdp":  # It gathers weights in the forward pass, so every replica must run one.
        del scenarios["a_replica_without_gradients_joins_the_decision"]
    return scenarios


if __name__ == "__main__":
    if not FSDP_SERVES_CPUS:
        supply_what_fsdp_lacks()
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=90))
    engine, folder = sys.argv[1:]
    shared.serve(WrappingKit(ENGINES[engine][0]), dist.get_rank(), folder, scenarios_for(engine))
    os._exit(0)  # The second replica dies here, with no farewell, while the first is in a step.
