"""Files that the release wrote from torch, TensorFlow and Paddle still open, and give the same bits."""

import json

import pytest
from safetensors import safe_open

from release import scenarios
from release.pins import DATA, FRAMEWORKS, assert_none, differences, pinned

RESUMED = {case: outcome for case, outcome in pinned("resumed").items() if case.endswith(FRAMEWORKS)}
LONG = ("paddle neutral tensorflow", "torch neutral paddle", "tensorflow neutral torch")
"""Without these, each framework still resumes its own checkpoint and another's, and is resumed by another."""


def contents(path):
    with safe_open(path, "numpy") as file:
        tensors = {name: file.get_tensor(name) for name in list(file.keys())}
        return {"header": json.loads(file.metadata()["header"]), **scenarios.checksums(tensors)}


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=pytest.mark.long if c in LONG else ()) for c in RESUMED]
)
def test_a_checkpoint_resumes_with_the_same_bits(case):
    """A case names the framework that saved, the kind of optimizer, and the framework that resumes."""
    assert_none(differences(RESUMED[case], scenarios.resume(*case.split())))


@pytest.mark.parametrize("optimizer", ["neutral", "own"])
@pytest.mark.parametrize("backend", FRAMEWORKS)
def test_a_loaded_checkpoint_is_saved_again_with_every_entry(backend, optimizer, tmp_path):
    path, amp = scenarios.checkpoint_path(backend, optimizer), scenarios.start(backend, optimizer, seed=1).amp
    amp.load(path)
    amp.save(tmp_path / "today")
    assert_none(differences(contents(path), contents(tmp_path / "today"), "the checkpoint"))


@pytest.mark.parametrize("backend", ["torch", "paddle", pytest.param("tensorflow", marks=pytest.mark.long)])
def test_a_recording_matches_a_fresh_one_of_the_same_run(backend):
    assert_none(differences(pinned("compared")[f"torch {backend}"], scenarios.compare("torch", backend)))


def test_the_pickled_torch_model_has_half_weights_and_wrapped_layers():
    import torch

    assert b"ampbridge_torch.layers" in (DATA / "model-torch.pickle").read_bytes()
    layer = scenarios.unpickled("model-torch").head
    assert (layer.weight.dtype, type(layer.forward).__name__) == (torch.float16, "Forward")


@pytest.mark.parametrize("backend", FRAMEWORKS)
def test_a_pickled_model_gives_the_same_outputs(backend):
    assert_none(differences(pinned("models")[f"{backend} outputs"], scenarios.pickled_model_outputs(backend)))


@pytest.mark.parametrize(
    ("backend", "level"),
    [("torch", "O1"), ("torch", "O2"), pytest.param("tensorflow", "O2", marks=pytest.mark.long)],
)
def test_a_pickled_model_trains_in_a_new_run_with_the_same_bits(backend, level):
    outcome = scenarios.train_pickled_model(backend, level)
    assert_none(differences(pinned("models")[f"{backend} {level}"], outcome))
