"""The simulated device itself: the budgets mean nothing unless it counts and refuses as CUDA would."""

import threading

import pytest
import torch

import simulated_cuda


def test_autocast_follows_cudas_lists():
    x = torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda"):
        assert (x @ x).dtype == torch.float16
        assert (x @ x).softmax(0).dtype == torch.float32  # A CPU's autocast leaves it half.


def test_the_backward_pass_runs_in_the_devices_thread():
    x, threads = torch.ones(2, device="cuda", requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    (x * 3).sum().backward()
    assert x.grad.tolist() == [3, 3]
    assert threads != [threading.get_ident()]


def test_mixed_devices_are_refused():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2, device="cpu")


def test_launches_bytes_and_memory_are_counted():
    x = torch.ones(1000, device="cuda")
    with simulated_cuda.recorded() as record:
        y = (x + x).view(10, 100).half()
        x.mul_(2)
    assert [event.nbytes for event in record.launches] == [12_000, 6000, 8000]
    assert (record.held, record.peak, record.waits) == (y.nbytes, 6000, [])


@pytest.mark.parametrize(
    "wait",
    [
        bool,
        float,
        torch.Tensor.tolist,
        torch.Tensor.cpu,
        torch.nonzero,
        lambda x: torch.tensor(1.0, device=x.device),
    ],
)
def test_waits_are_counted(wait):
    x = torch.ones(1, device="cuda")
    with simulated_cuda.recorded() as record:
        wait(x)
    assert len(record.waits) == 1


def test_a_list_is_one_launch_only_if_its_tensors_are_alike():
    tensors = [torch.ones(2, 3, device="cuda") for _ in range(5)]
    turned = [torch.ones(3, 2, device="cuda").t() for _ in range(5)]
    for others, launches in ((tensors, 1), (turned, 5)):
        with simulated_cuda.recorded() as record:
            torch._foreach_add_(tensors, others)
        assert len(record.launches) == launches


def test_a_list_is_copied_across_devices_pair_by_pair():
    targets = [torch.zeros(2, device=device) for device in ("cuda", "cuda", "cpu", "cpu")]
    sources = [torch.ones(2, device=device) for device in ("cuda", "cpu", "cuda", "cpu")]
    with simulated_cuda.recorded() as record:
        torch._foreach_copy_(targets, sources)
    assert [event.kind for event in record.events] == ["launch", "wait", "wait"]
    assert [target.tolist() for target in targets] == [[1, 1]] * 4


def test_float64_can_be_taken_away():
    x = torch.ones(2, device="cuda")
    with simulated_cuda.without_float64(), pytest.raises(TypeError, match="float64"):
        x.double()
    assert x.double().dtype == torch.float64
