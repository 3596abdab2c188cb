"""Seeded dropout makes its masks on the device."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import simulated_cuda
from torch_masks import assert_masked_by, factors, seeded


@pytest.mark.parametrize("shape", [(), (7,), (33, 65)])
def test_the_device_draws_numpys_bits(shape):
    amp = seeded(dtype="float16", arithmetic="native")
    for step in (1, 2):
        with amp.autocast():
            masks = [F.dropout(torch.ones(shape), 0.3) for _ in range(2)]
        for site, mask in enumerate(masks):
            assert mask.is_cuda
            assert_masked_by(mask, factors(shape, 0.3, site, step))


def test_a_step_with_masks_neither_waits_for_the_device_nor_copies_to_it():
    model, x = nn.TransformerEncoderLayer(8, 2, 16, 0.2, batch_first=True), torch.randn(2, 5, 8)
    amp = seeded(model, "bfloat16", "native", loss_scale=1)
    for _ in range(4):
        with simulated_cuda.recorded() as record:
            amp.step(lambda: checkpoint(model, x, use_reentrant=False, preserve_rng_state=False).sum())
    assert not record.waits, record
    assert {event.kind for event in record.events if "dropout" in event.caller} == {"launch"}
