"""Programs written against the release's public names. Each returns its outcome as plain data.

`write_pins.py` runs them on the release, and the tests run them on this tree. As a script, this module
makes the calls that its argument lists, and prints their outcomes as JSON.
"""

import contextlib
import dataclasses
import hashlib
import io
import json
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np

import ampbridge
from ampbridge import DynamicScale, MixedPrecision, Policy, StaticScale, optim, presets
from ampbridge.cli import main
from release.networks import NETWORKS, fractions, starting_weights
from release.pins import DATA, pinned

POLICY = Policy(
    "float16",
    level="O2",
    arithmetic="exact",
    loss_scale=DynamicScale(256, growth_interval=2),
    accumulate=3,
    clip_norm=1.0,
    ema_decay=0.9,
)
BATCHES = [
    (fractions([2, i], (8, 4), 10_000), fractions([3, i], (8, 2), 10_000) * (2**20 if i in (1, 13) else 1))
    for i in range(19)
]
"""The first and the fifth window overflow float16 in the backward pass."""
SAVED_AFTER = 8
"""One window has been skipped and one applied, and the third lacks its last micro-batch."""
RECORDED_STEPS = 6


def checksums(arrays):
    def checksum(array):
        return f"{array.dtype}{list(array.shape)} {hashlib.sha256(array.tobytes()).hexdigest()[:12]}"

    return {name: checksum(np.asarray(value)) for name, value in arrays.items() if name != "header"}


class Run:
    def __init__(self, network, optimizer, scheduler=None, policy=POLICY):
        self.network = network
        self.amp = MixedPrecision(network.model, optimizer, policy, scheduler=scheduler)

    def train(self, batches):
        """One line for each micro-batch. `repr` keeps every bit of a float."""
        lines = []
        for batch in batches:
            report = self.amp.step(self.network.loss, *map(self.network.tensor, batch))
            numbers = [
                f"{name} {float(getattr(report, name))!r}" for name in ("loss", "scale", "lr", "grad_norm")
            ]
            flags = [name for name in ("applied", "skipped") if bool(getattr(report, name))]
            lines.append(" ".join(numbers + flags))
        return lines

    def outcome(self, batches):
        return {"steps": self.train(batches), "state": checksums(self.amp.state_dict())}


def start(backend, optimizer="neutral", seed=0):
    network = NETWORKS[backend].build(starting_weights(seed))
    if optimizer == "neutral":
        return Run(network, optim.AdamW(0.01, spare_norms_and_biases=True), optim.WarmupCosine(0, 9))
    policy = POLICY
    if backend == "tiny":
        import user_classes

        policy = dataclasses.replace(POLICY, loss_scale=user_classes.Creeping())
    return Run(network, *network.own_optimizer(), policy)


# Checkpoints and recordings


def checkpoint_path(backend, optimizer):
    return DATA / f"checkpoint-{backend}-{optimizer}.safetensors"


def save(backend, optimizer, path):
    """Train from the start into the middle of a window, and save."""
    run = start(backend, optimizer)
    run.train(BATCHES[:SAVED_AFTER])
    run.amp.save(path)


def resume(source, optimizer, target):
    """Load the release's checkpoint into a model with other weights, and train to the end."""
    run = start(target, optimizer, seed=1)
    # The tutorial's backend does not describe its layers, so its matrices are paired by a mapping.
    by_hand = source != target and "tiny" in (source, target)
    mapping = {name: name for name in ("first.weight", "head.weight")} if by_hand else None
    run.amp.load(checkpoint_path(source, optimizer), mapping=mapping)
    return run.outcome(BATCHES[SAVED_AFTER:])


def record(backend, path, seed=0):
    run = start(backend, seed=seed)
    # The tutorial's backend cannot record the outputs of layers.
    with ampbridge.record(run.amp, path, tensors=RECORDED_STEPS, outputs=() if backend == "tiny" else 1):
        run.train(BATCHES[:RECORDED_STEPS])


def compare(source, target):
    """Compare the release's recording with a fresh one of the same run, and one of them with another run."""
    outcome, runs = {}, ["same run", "other weights"] if target == "tiny" else ["same run"]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        fresh, report = Path(folder, "fresh.jsonl"), Path(folder, "report.json")
        for seed, name in enumerate(runs):
            record(target, fresh, seed)
            status = main(
                ["compare", str(DATA / f"recording-{source}.jsonl"), str(fresh), f"--json={report}"]
            )
            result = json.loads(report.read_text("utf-8"))
            first = result["first_difference"]
            outcome[name] = {
                "status": status,
                "match": result["match"],
                "keys": dict.fromkeys([*result, *(first or ())]),
                "first difference": first
                and [first[key] for key in ("step", "stage", "tensor", "looks_like")],
            }
    return outcome


# Policy files and pickles


def file_policies():
    """Between them they have each kind of loss scale, and the fields that tests/data/formats leaves alone."""
    import user_classes

    return {
        "dynamic": POLICY,
        "static": Policy("bfloat16", loss_scale=8, reduce_every="step", reduce_in_half=True),
        "plugin": Policy("float16", loss_scale=user_classes.Creeping(1.5)),
    }


def load_policies():
    """Whether each of the release's policy files loads equal to the policy that it was written from."""
    policies = file_policies()
    return {
        path.name: ampbridge.load_policy(path) == policies[path.stem.removeprefix("policy-")]
        for path in DATA.glob("policy-*")
    }


def settings():
    """The objects that `settings.pickle` holds."""
    arguments = {
        "tf_contrib": (2.0**10, 2),
        "mindspore_cell": (2.0**10, 2, 2),
        "mindspore_amp": (2.0**10, 2, 2),
    }
    arguments |= {"jmp": (2.0**10,)}
    dialects = [name for name in pinned("api-core")["ampbridge.presets"]["exports"] if name != "from_state"]
    group = optim.Group(["head.*"], lr_scale=0.5, weight_decay=0.1)
    return {
        "Policy": dataclasses.replace(POLICY, deny_layers=["head"], clip_rule="torch"),
        "StaticScale": StaticScale(64),
        "DynamicScale": DynamicScale(512, 4, 0.25, 1, hysteresis=2, max_scale=2**12),
        **{f"presets.{name}": getattr(presets, name)(*arguments.get(name, ())) for name in dialects},
        "SGD": optim.SGD(0.1, 0.9, nesterov=True, weight_decay=0.01, groups=[group]),
        "Adam": optim.Adam(0.01, (0.8, 0.9), weight_decay=0.1, variant="keras", params=["*"]),
        "AdamW": optim.AdamW(0.01, variant="bert"),
        "WarmupPolynomial": optim.WarmupPolynomial(1, 5, end_factor=0.1, power=2),
        "WarmupCosine": optim.WarmupCosine(1, 5, decay_from_start=True),
    }


def unpickled(name):
    return pickle.loads((DATA / f"{name}.pickle").read_bytes())


def train_with_pickled_settings():
    """Train with each unpickled object in turn. Presets are left out, since each is a DynamicScale."""
    outcome = {}
    for name, value in unpickled("settings").items():
        if name.startswith("presets."):
            continue
        policy = value if isinstance(value, Policy) else POLICY
        if isinstance(value, ampbridge.ScaleRule):
            policy = dataclasses.replace(POLICY, loss_scale=value)
        optimizer = value if isinstance(value, optim.Optimizer) else optim.SGD(0.1)
        schedule = value if isinstance(value, optim.Schedule) else None
        run = Run(NETWORKS["tiny"].build(starting_weights(0)), optimizer, schedule, policy)
        run.train(BATCHES[:9])
        optimizer.lr /= 2
        outcome[name] = {"last step": run.train(BATCHES[9:12])[-1], **checksums(run.amp.master_weights())}
    return outcome


def pickled_model_outputs(backend):
    """The outputs outside any run. The weights and inputs have so few bits that float32 never rounds."""
    network = NETWORKS[backend](unpickled(f"model-{backend}"))
    outputs = network.model(network.tensor(fractions(4, (3, 4), 1024)))
    values = outputs.detach().numpy() if backend == "torch" else outputs.numpy()
    return {"dtype": values.dtype.name, "values": values.tolist()}


def train_pickled_model(backend, level):
    """Train the unpickled torch or Keras model in a new run, and export it."""
    network = NETWORKS[backend](unpickled(f"model-{backend}"))
    if backend == "torch":
        network.model.train()
    run = Run(network, optim.AdamW(0.01), policy=dataclasses.replace(POLICY, level=level))
    steps = run.train(BATCHES[3:9])
    run.amp.export()
    weights = network.model.weights if backend == "tensorflow" else network.model.parameters()
    arrays = [weight.detach().numpy() if backend == "torch" else weight.numpy() for weight in weights]
    return {"steps": steps, "exported": list(checksums(dict(enumerate(arrays))).values())}


if __name__ == "__main__":
    print(json.dumps([globals()[name](*arguments) for name, *arguments in json.loads(sys.argv[1])]))
