import copy
import dataclasses

import pytest

from ampbridge import AmpError, Logger, MixedPrecision, Policy, SettingError, optim


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Policy("float8"), "dtype must be one of float16, bfloat16, float32; got 'float8'"),
        (lambda: Policy(None), "dtype"),
        (lambda: Policy("float16", level="O3"), "level"),
        (lambda: Policy("float16", master_weights=False), "needs level='O2'"),
        (lambda: Policy("float16", master_weights="no"), "master_weights"),
        (lambda: Policy("float16", loss_scale="dynamc"), "loss_scale"),
        (lambda: Policy("float16", loss_scale=True), "loss_scale"),
        (lambda: Policy("float16", accumulate=0), "accumulate"),
        (lambda: Policy("float16", accumulate=1.5), "accumulate"),
        (lambda: Policy("float16", clip_norm=0), "clip_norm"),
        (lambda: Policy("float16", clip_norm=float("nan")), "clip_norm"),
        (lambda: Policy("float16", clip_nrom=1), "Did you mean 'clip_norm'"),
        (lambda: Policy("float16", arithmetic="precise"), "arithmetic"),
        (lambda: Policy("float16", deny_ops="softmx"), "Did you mean 'softmax'"),
        (lambda: Policy("float16", allow_ops="norm", deny_ops="norm"), "both"),
        (lambda: Policy("float16", arithmetic="exact", promote=False), "exact"),
        (lambda: Policy("float16", ema_decay=1), "ema_decay"),
        (lambda: optim.SGD(-1), "lr"),
        (lambda: optim.SGD(0.1, nesterov=True), "momentum"),
        (lambda: optim.AdamW(iter([])), "no parameters"),
        (lambda: optim.Adam(betas=(0.9, 1)), "betas"),
        (lambda: optim.Adam(eps=0), "eps"),
        (lambda: optim.Adam(variant="tf"), "variant"),
        (lambda: optim.Adam(groups=[{"lr": 1}]), "optim.Group"),
        (lambda: setattr(optim.Adam(), "learning_rate", 1), "Only lr"),
        (lambda: optim.WarmupCosine(10, 10), "below total_steps"),
        (lambda: Logger(every=0), "every"),
        (
            lambda: MixedPrecision(object(), optim.SGD(), Policy("float16")),
            "No plugin knows.*builtins.object",
        ),
        (lambda: MixedPrecision([], optim.SGD(), Policy("float16")), "at least one model"),
        (lambda: MixedPrecision(object(), optim.SGD(), "float16"), "must be a Policy"),
    ],
)
def test_wrong_settings_are_refused_by_name(make, cause):
    with pytest.raises(SettingError, match=cause) as caught:
        make()
    assert isinstance(caught.value, AmpError)


def test_a_policy_is_frozen_hashable_and_takes_common_spellings():
    policy = Policy("BF16", level="o2", deny_layers="head")
    assert policy == Policy("torch.bfloat16", level="O2", deny_layers=["head"]) == copy.deepcopy(policy)
    assert len({policy, dataclasses.replace(policy, accumulate=2), dataclasses.replace(policy)}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.level = "O1"


def test_one_neutral_optimizer_serves_several_runs_and_its_copy_goes_its_own_way(harness):
    optimizer = optim.SGD(0.1, 0.5)
    runs = [harness.dictated(Policy("float32"), o) for o in (optimizer, optimizer, copy.deepcopy(optimizer))]
    optimizer.lr = 0.5
    for run in runs:
        run.step(1)
    assert [run["w"] for run in runs] == pytest.approx([0.5, 0.5, 0.9])


def test_a_model_without_trainable_weights_is_refused(harness):
    with pytest.raises(SettingError, match="no trainable weights"):
        harness.dictated(Policy("float16"), frozen=["w", "trap"])


def test_a_stuck_run_names_the_weight_that_does_not_fit(harness):
    run = harness.product(Policy("float16", stuck_after=2, on_stuck="raise"), 70000)
    run.run([[1]], [[1]])
    with pytest.raises(AmpError, match="'w' does not fit float16"):
        run.run([[1]], [[1]])
