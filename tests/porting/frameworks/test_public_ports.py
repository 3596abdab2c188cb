"""The examples' ports of public models match for 20 steps, and a mistake in each is located."""

import pytest

from support import ROOT, output_of

pytestmark = pytest.mark.long
PORTS = {
    "port_resnet50.py": "stages.2.layers.2.layer.1.normalization has momentum 0.9 in the original and 0.1",
    "port_minilm.py keras": "encoder.layer.3.output.LayerNorm has epsilon 1e-12 in the original and 0.001 in the port",
    "port_minilm.py paddle": "layer.3.intermediate.dense is followed by the exact gelu (erf) in the original and relu",
    "port_minilm.py jax": "layer.3.intermediate.dense is followed by the exact gelu (erf) in the original and gelu",
    "port_distilgpt2.py": "h.3.mlp.c_fc is followed by gelu with the tanh approximation in the original and the exact",
}


def verdict(command):
    name, *arguments = command.split()
    return output_of(ROOT / "examples" / name, *arguments, timeout=1800).splitlines()


@pytest.mark.parametrize("command", PORTS)
def test_a_port_matches(command):
    assert "Match: 20 steps agree bit for bit." in verdict(command)


@pytest.mark.parametrize("command", PORTS)
def test_a_planted_mistake_is_located(command):
    (cause,) = (line for line in verdict(f"{command} --mistake") if line.startswith("Likely cause: "))
    assert PORTS[command] in cause
