import pytest

from ampbridge import Policy, optim
from ampbridge.conformance.harness import assert_same_state, batches


@pytest.mark.parametrize("stop", [0, 2, 3])
def test_the_registry_holds_all_that_a_step_changes(harness, mix_in, stop):
    """So a backend can pass the state through a pure function, or put it back, without knowing what it is."""
    listings = []

    @mix_in
    class Attached:
        def attach_state(self, cells):
            listings.append(cells)

    policy = Policy("float16", level="O2", accumulate=2, ema_decay=0.9, clip_norm=1, stuck_after=5)
    run = harness.network(policy, optim.AdamW(0.01), scheduler=optim.WarmupCosine(1, 9))
    data = batches(12, overflows=[3])
    for batch in data[:stop]:
        run.run(*batch)
    kept = {key: cell.numpy() for key, cell in listings[0]().items()}
    reports, state = [repr(run.run(*batch)) for batch in data[stop:]], run.amp.state_dict()
    assert any("applied=True" in report for report in reports)
    assert any("skipped=True" in report for report in reports)

    for key, array in kept.items():
        listings[0]()[key].load(array)
    assert [repr(run.run(*batch)) for batch in data[stop:]] == reports
    assert_same_state(run.amp.state_dict(), state)
