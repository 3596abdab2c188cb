"""Files that the release wrote still open, and give the same bits. These need no framework."""

import pytest

from ampbridge import optim
from release import installed, scenarios
from release.pins import assert_none, differences, pinned

CHECKPOINTS = ["tiny neutral tiny", "tiny own tiny", "paddle neutral tiny"]


@pytest.fixture(scope="module")
def outcomes():
    """Every scenario on the frozen tutorial backend, run in one process to save time."""
    calls = [f"resume {case}" for case in CHECKPOINTS]
    calls += ["compare tiny tiny", "load_policies", "train_with_pickled_settings"]
    return dict(zip(calls, installed.scenarios(*map(str.split, calls)), strict=True))


@pytest.mark.parametrize("case", CHECKPOINTS)
def test_a_checkpoint_resumes_with_the_same_bits(outcomes, case):
    assert_none(differences(pinned("resumed")[case], outcomes[f"resume {case}"]))


def test_a_recording_matches_a_fresh_one_of_the_same_run_and_no_other(outcomes):
    assert_none(differences(pinned("compared")["tiny tiny"], outcomes["compare tiny tiny"]))


def test_policy_files_load_equal(outcomes):
    names = [
        f"policy-{kind}.{suffix}" for kind in ("dynamic", "static", "plugin") for suffix in ("toml", "json")
    ]
    assert outcomes["load_policies"] == dict.fromkeys(names, True)


def test_pickled_settings_equal_those_made_today():
    stored, made = scenarios.unpickled("settings"), scenarios.settings()
    assert stored.keys() == made.keys()
    for name, value in stored.items():
        assert type(value) is type(made[name]), name
        if isinstance(value, optim.Optimizer):  # Optimizers compare by identity.
            released = [key.rpartition(".")[2] for key in pinned("api-core") if f".optim.{name}." in key]
            for key in released:
                assert callable(getattr(value, key)) or getattr(value, key) == getattr(made[name], key), key
        else:
            assert value == made[name], name


def test_pickled_settings_train_with_the_same_bits(outcomes):
    assert_none(differences(pinned("settings-trained"), outcomes["train_with_pickled_settings"]))
