"""A compiled step under the rules of CUDA graphs, which a stand-in for inductor enforces."""

import copy

import pytest
import torch
from torch import nn

import simulated_cuda
from ampbridge import DynamicScale, MixedPrecision, Policy, SettingError, optim
from ampbridge_torch.private.compiler import can_trace_autograd


class Replaying:
    """A dynamo backend. As under CUDA graphs, a run overwrites the outputs of the run before it."""

    def __init__(self):
        self.modes, self.faults, self.written = [], [], 0

    def __call__(self, graph, examples, mode=None):
        self.modes.append(mode)
        inputs = [node for node in graph.graph.nodes if node.op == "placeholder"]
        marked = [node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type") for node in inputs]
        addresses, outputs = {}, []

        def run(*arguments):
            tensors = {i: x for i, x in enumerate(arguments) if isinstance(x, torch.Tensor)}
            before = {i: x.detach().clone() for i, x in tensors.items()}
            for output in outputs:
                output.detach().fill_(77)
            with simulated_cuda.recorded() as record:
                results = graph(*arguments)
            for i, x in tensors.items():
                is_written = not torch.allclose(x, before[i], rtol=0, atol=0, equal_nan=True)
                self.written += is_written
                if not x.is_cuda or (is_written and not marked[i]):
                    self.faults.append(f"{inputs[i].name} prevents the capture")
                if marked[i] and addresses.setdefault(i, x.data_ptr()) != x.data_ptr():
                    self.faults.append(f"{inputs[i].name} has moved")
            # Inductor makes a constant of a vector that is written out, which here is copied from the host.
            self.faults += [event for event in record.waits if event.operator != "copy_"]
            given = {x.data_ptr() for x in tensors.values()}
            outputs[:] = [x for x in results if isinstance(x, torch.Tensor) and x.data_ptr() not in given]
            return results

        return run


def trained(model, make_step, optimizer, settings):
    model = copy.deepcopy(model)
    policy = Policy("float16", loss_scale=DynamicScale(8), clip_norm=1, **settings)
    amp = MixedPrecision(model, optimizer(model), policy)

    def loss_fn(x):
        y = model(x).float()
        return y.square().mean(), {"mean": y.mean()}

    step, x = make_step(amp, loss_fn), torch.arange(12.0, device="cuda").view(3, 4).sin()
    model[1].register_buffer("late", torch.ones(2, device="cuda"))
    reports = [step(x * size) for size in (1, 2, 1e9, 1, 3, 1)]
    fields = [[float(r.loss), float(r.scale), float(r.skipped), float(r.extras["mean"])] for r in reports]
    return torch.tensor(fields), model.state_dict()


CASES = {
    "one graph": (lambda model: optim.SGD(0.1, 0.9), {"level": "O2", "accumulate": 2, "ema_decay": 0.9}),
    "torch's optimizer": (lambda model: torch.optim.SGD(model.parameters(), 0.1), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_replayed_step_can_be_captured_and_its_reports_last(case):
    model, backend = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4)).cuda(), Replaying()

    def compiled(amp, loss_fn):
        return amp.compile(loss_fn, "reduce-overhead", backend=backend, fullgraph=can_trace_autograd())

    found = trained(model, compiled, *CASES[case])
    expected = trained(model, lambda amp, loss_fn: amp.compile(loss_fn, "eager"), *CASES[case])
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=1e-3, atol=1e-5)
    assert (set(backend.modes), backend.faults) == ({"reduce-overhead"}, [])
    assert backend.written


def test_an_unknown_mode_is_told_the_known_ones():
    amp = MixedPrecision(nn.Linear(2, 2).cuda(), optim.SGD(), Policy("float16"))
    with pytest.raises(SettingError, match=r"eager and compile.*reduce-overhead.*got 'fast'"):
        amp.compile(lambda: None, "fast")
