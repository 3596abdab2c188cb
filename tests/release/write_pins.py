"""Write everything in data/ with the release's own code. README.md says how to run it."""

import dataclasses
import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np

import ampbridge
from ampbridge import optim
from ampbridge.cli import main
from release import installed, lightning_scenario, public_api, scenarios
from release.networks import NETWORKS, SHAPES, fractions
from release.pins import DATA, FRAMEWORKS, FROZEN_TUTORIAL, HERE, PUBLIC_NAMES, source_digest

RELEASE_DIGEST = "5067deb4a8c63364843751207408016a9b9937265210bcea8c0eeccbbae2cc63"
"""The checksum of `ampbridge/` and `plugins/` at f94e435."""


def write(name, entries):
    """One entry to a line, so that a difference between two versions of the file can be read."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    (DATA / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def write_api(checkout):
    for group, paths in PUBLIC_NAMES.items():
        records = public_api.describe(paths)
        assert set(paths) <= set(records)
        write(f"api-{group}", records)
    write("api-command", public_api.describe_command(main))
    write("api-package", public_api.describe_package(checkout / "pyproject.toml"))


def write_tutorial(checkout):
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(checkout / "examples" / "tutorial_backend", FROZEN_TUTORIAL, ignore=ignored)
    write("tutorial-source", {"sha256": source_digest(FROZEN_TUTORIAL)})
    write("tutorial-verify", installed.verify())
    results = installed.conformance()
    assert all(result == "passed" or result.startswith("skipped") for result in results.values()), results
    write("tutorial-conformance", {name: result for name, result in results.items() if result == "passed"})


def run(backend, name, *arguments):
    """Run a scenario in this process, or in one of its own if the tutorial's backend is to train."""
    if backend == "tiny":
        return installed.scenarios([name, *arguments])[0]
    return getattr(scenarios, name)(*arguments)


def write_checkpoints():
    outcomes = {}
    for source in NETWORKS:
        for optimizer in ("neutral", "own"):
            run(source, "save", source, optimizer, scenarios.checkpoint_path(source, optimizer))
            moves = optimizer == "neutral" and source in FRAMEWORKS
            for target in FRAMEWORKS if moves else [source]:
                outcomes[f"{source} {optimizer} {target}"] = run(target, "resume", source, optimizer, target)
    for source, target in (("tiny", "paddle"), ("paddle", "tiny")):
        outcomes[f"{source} neutral {target}"] = run(target, "resume", source, "neutral", target)
    write("resumed", outcomes)
    lightning_scenario.save()
    write("resumed-lightning", lightning_scenario.resume())


def write_recordings():
    outcomes = {}
    for source, targets in {"torch": FRAMEWORKS, "tiny": ["tiny"]}.items():
        run(source, "record", source, DATA / f"recording-{source}.jsonl")
        outcomes |= {f"{source} {target}": run(target, "compare", source, target) for target in targets}
    assert all(outcome["same run"]["match"] for outcome in outcomes.values())
    write("compared", outcomes)


def write_settings():
    sys.path.append(str(HERE / "user_code"))
    for name, policy in scenarios.file_policies().items():
        for suffix in ("toml", "json"):
            ampbridge.save_policy(policy, DATA / f"policy-{name}.{suffix}")
    (DATA / "settings.pickle").write_bytes(pickle.dumps(scenarios.settings()))
    write("settings-trained", run("tiny", "train_with_pickled_settings"))


def model_with_few_bits(backend):
    """A network in evaluation mode whose batch norm divides by 1, and whose weights are eighths."""
    network = NETWORKS[backend].build({name: fractions(5, shape, 8) for name, shape in SHAPES.items()})
    variance = np.full(6, 0.75, np.float32)
    if backend == "tensorflow":
        norm = network.model.get_layer("norm")
        norm.epsilon = 0.25
        norm.moving_variance.assign(variance)
    elif backend == "torch":
        network.model.eval()
        network.model.norm.eps = 0.25
        network.model.norm.running_var.copy_(network.tensor(variance))
    else:
        network.model.eval()
        network.model.norm._epsilon = 0.25
        network.model.norm._variance.set_value(variance)
    return network


def write_models():
    outcomes = {}
    policy = dataclasses.replace(scenarios.POLICY, accumulate=1, allow_layers=["first"], deny_layers=["norm"])
    for backend in FRAMEWORKS:
        live = scenarios.Run(model_with_few_bits(backend), optim.SGD(0.1), policy=policy)
        # The step is skipped, so the model has been through one and keeps its values.
        assert live.train(scenarios.BATCHES[1:2])[0].endswith("skipped")
        (DATA / f"model-{backend}.pickle").write_bytes(pickle.dumps(live.network.model))
        outcomes[f"{backend} outputs"] = scenarios.pickled_model_outputs(backend)
    # Paddle's parameters come out of a pickle as plain tensors, whose products the release fails to round.
    # Those bits are wrong, so they are not pinned.
    for backend, level in (("torch", "O1"), ("torch", "O2"), ("tensorflow", "O2")):
        outcomes[f"{backend} {level}"] = scenarios.train_pickled_model(backend, level)
    write("models", outcomes)


if __name__ == "__main__":
    checkout = Path(ampbridge.__file__).parent.parent
    if source_digest(checkout / "ampbridge", checkout / "plugins") != RELEASE_DIGEST:
        sys.exit(f"ampbridge is imported from {checkout}, which is not an unchanged checkout of f94e435.")
    shutil.rmtree(DATA, ignore_errors=True)
    DATA.mkdir()
    write_api(checkout)
    write_tutorial(checkout)
    write_checkpoints()
    write_recordings()
    write_settings()
    write_models()
