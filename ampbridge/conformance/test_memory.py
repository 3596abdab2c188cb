"""A long run holds on to nothing."""

import gc
import sys

from ampbridge import DynamicScale, Policy, optim
from ampbridge.conformance.harness import batches


def test_no_growth_over_2000_steps(eager):
    """Every tensor that is kept has a Python object, so a leak of one a step shows in their count."""
    policy = Policy("float16", level="O2", loss_scale=DynamicScale(256, growth_interval=5), accumulate=2)
    run, data = eager.network(policy, optim.AdamW()), batches(50, overflows=[3])

    def blocks_after(steps):
        for step in range(steps):
            run.run(*data[step % len(data)])
        eager.kit.clear_caches()
        gc.collect()
        return sys.getallocatedblocks()

    warm = blocks_after(500)
    assert blocks_after(1500) - warm < 750
