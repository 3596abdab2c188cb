"""transformers' architectures train as near to float32 as under `torch.autocast`, and generate."""

import copy
import runpy
from pathlib import Path

import pytest
import torch

from ampbridge import MixedPrecision, Policy, optim

ARCHITECTURES = runpy.run_path(str(Path(__file__).with_name("architectures.py")))
QUICK = ("gpt2/upcast", "mixtral/unaligned", "switch_transformers", "mamba")
STAND_INS = {"deberta": "deberta-v2", "longt5": "t5"}
"""`torch.autocast` cannot train these in float16, so its distance is taken on a like model."""
SCALES = (1024, 32, 1, 1 / 32)
"""Each run takes the first loss scale at which its gradients are finite."""


def build(name):
    model, batch = ARCHITECTURES["build"](name)
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable()
    return model, batch


class Routing:
    """Has every run choose the experts that the first one chose.

    Where two experts nearly tie, any rounding may pick the other, which says nothing about the arithmetic.
    """

    def __init__(self):
        self.topk, self.choices, self.position = torch.topk, [], 0

    def __call__(self, scores, k, dim=-1, **settings):
        if self.position == len(self.choices):
            self.choices.append(self.topk(scores, k, dim, **settings).indices)
        indices, self.position = self.choices[self.position], self.position + 1
        return torch.return_types.topk((scores.gather(dim, indices), indices))

    def run(self, function):
        self.position = 0
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "topk", self)
            patch.setattr(torch.Tensor, "topk", lambda *args, **kwargs: self(*args, **kwargs))
            return function()


class Trial:
    """One architecture, with its gradients in float32."""

    def __init__(self, name):
        (self.model, self.batch), self.routing = build(name), Routing()
        self.reference = self.routing.run(lambda: self.with_torch(None, 1))

    def flattened(self, gradients):
        found = [(gradients.get(name), p) for name, p in self.model.named_parameters()]
        return torch.cat([(torch.zeros_like(p) if g is None else g).double().flatten() for g, p in found])

    def with_torch(self, dtype, scale):
        model = copy.deepcopy(self.model)
        with torch.autocast(model.device.type, dtype, enabled=dtype is not None):
            loss = model(**self.batch).loss
        (loss.float() * scale).backward()
        return self.flattened({name: p.grad for name, p in model.named_parameters()}) / scale

    def with_ampbridge(self, dtype, scale, **settings):
        self.trained = copy.deepcopy(self.model)
        self.amp = MixedPrecision(self.trained, optim.SGD(1e-4), Policy(dtype, loss_scale=scale, **settings))
        with self.amp.autocast():
            loss = self.trained(**self.batch).loss
        self.amp.backward(loss)
        gradients = self.flattened(self.amp.gradients())
        assert bool(self.amp.update().applied) == bool(gradients.isfinite().all())
        return gradients

    def distance(self, gradients_at):
        for scale in SCALES:
            gradients = self.routing.run(lambda scale=scale: gradients_at(scale))
            if gradients.isfinite().all():
                return float((gradients - self.reference).norm() / self.reference.norm())
        raise AssertionError("The gradients are finite at no loss scale.")

    def torch_distance(self, dtype):
        return self.distance(lambda scale: self.with_torch(getattr(torch, dtype), scale))

    def check_generation(self):
        """Each step's logits, which come through the cache, are near those of float32 for the same tokens."""
        inputs = {key: value[1:2] for key, value in self.batch.items() if key != "labels"}
        settings = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False, "num_beams": 1}
        settings |= {"return_dict_in_generate": True, "output_logits": True}
        self.trained.eval()
        routing = Routing()
        plain = routing.run(lambda: self.trained.generate(**inputs, **settings))
        tokens = iter(plain.sequences[0, -3:])

        def same_token(ids, scores):
            return torch.full_like(scores, -torch.inf).index_fill(1, next(tokens)[None], 0)

        with self.amp.autocast():
            ours = routing.run(
                lambda: self.trained.generate(**inputs, **settings, logits_processor=[same_token])
            )
        found, expected = torch.cat(ours.logits).float(), torch.cat(plain.logits)
        assert 0 < (found - expected).norm() / expected.norm() < 16 * torch.finfo(torch.float16).eps


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.filterwarnings("ignore::ampbridge.AmpWarning")  # Some gradients need a loss scale below 1.
@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.long) for n in ARCHITECTURES["TASKS"]]
)
def test_an_architecture(name):
    trial, ratios = Trial(name), {}
    if name in STAND_INS:
        with pytest.raises((RuntimeError, AssertionError), match=r"overflow|finite at no loss scale"):
            trial.torch_distance("float16")
    yardstick = Trial(STAND_INS[name]) if name in STAND_INS else trial
    for dtype in ("float16", "bfloat16"):
        theirs = yardstick.torch_distance(dtype)
        for level, arithmetic in [("O1", "native"), ("O2", "native"), ("O1", "exact"), ("O2", "exact")]:
            settings = {"dtype": dtype, "level": level, "arithmetic": arithmetic}
            ours = trial.distance(lambda scale, given=settings: trial.with_ampbridge(scale=scale, **given))
            ratios[dtype, level, arithmetic] = ours / theirs
            assert {p.dtype for p in trial.trained.parameters()} == {torch.float32}
            if dtype == "float16" and level == "O2" and trial.model.can_generate():
                trial.check_generation()
    assert {key: ratio for key, ratio in ratios.items() if not 0.01 < ratio <= 4} == {}
