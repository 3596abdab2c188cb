"""`amp.diagnose` on models that we did not write."""

import runpy
from pathlib import Path

import pytest
import transformers

from ampbridge import MixedPrecision, Policy, optim

ARCHITECTURES = runpy.run_path(str(Path(__file__).with_name("architectures.py")))
QUICK = ("gpt2/upcast", "mixtral")
CAUSES = {
    "conditional_detr": ["overflow", None],  # No one loss scale fits all of its gradients into float16.
    "deformable_detr": [
        "rounding",
        "rounding",
    ],  # It starts by sampling on the grid, where the gradient jumps.
}


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.long) for n in ARCHITECTURES["TASKS"]]
)
def test_a_healthy_architecture_has_no_cause(name):
    (model, batch), causes = ARCHITECTURES["build"](name), []
    for policy in (Policy("float16"), Policy("bfloat16", level="O2")):
        amp = MixedPrecision(model, optim.SGD(0), policy)
        causes.append(amp.diagnose(model, **batch).cause)
        amp.export()
    assert causes == CAUSES.get(name, [None, None])


@pytest.mark.long
@pytest.mark.parametrize(("level", "drops"), [("O1", False), ("O1", True), ("O2", True)])
def test_it_finds_the_layers_that_flan_t5_keeps_in_float32(level, drops, device):
    """This test downloads the model."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("google/flan-t5-small")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small").to(device).train(drops)
    texts = [
        "translate English to German: The house is wonderful.",
        "summarize: A prism bends blue light most.",
    ]
    batch = tokenizer(
        texts, text_target=["Das Haus ist wunderbar.", "Prisms"], padding=True, return_tensors="pt"
    )
    for module in model.modules():
        module._keep_in_fp32_modules = []
    amp = MixedPrecision(model, optim.SGD(0), Policy("float16", level=level))
    found = amp.diagnose(model, **batch)
    assert found.cause == "overflow"
    assert found.layer in found.policy.deny_layers
    assert {name.rpartition(".")[2] for name in found.policy.deny_layers} == {"wo"}
    amp.export()
    amp = MixedPrecision(model, optim.SGD(0), found.policy)
    reports = [amp.step(model, **batch) for _ in range(6)]
    assert reports[0].applied
    assert not any(report.forward_fault for report in reports)
