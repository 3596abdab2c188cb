import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ampbridge import MixedPrecision, Policy, optim
from support import assert_example_learns


@pytest.mark.long
def test_the_pretrained_example_learns():
    assert_example_learns("finetune_minilm.py")


@pytest.mark.parametrize(
    ("kind", "arithmetic"),
    [
        ("gpt2", "native"),
        ("llama", "exact"),
        pytest.param("gpt2", "exact", marks=pytest.mark.long),
        pytest.param("llama", "native", marks=pytest.mark.long),
    ],
)
def test_a_language_model_trains_with_recomputation_then_generates_and_saves(kind, arithmetic, tmp_path):
    sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(kind, intermediate_size=32, bos_token_id=0, eos_token_id=0, **sizes)
    model, ids = AutoModelForCausalLM.from_config(config), torch.arange(1, 13).view(1, 12)
    model.gradient_checkpointing_enable()
    amp = MixedPrecision(model, optim.AdamW(0.02), Policy("bfloat16", level="O2", arithmetic=arithmetic))
    for _ in range(40):
        amp.step(lambda: model(ids, labels=ids).loss)
    assert model.eval().generate(ids[:, :3], max_new_tokens=9, do_sample=False).tolist() == ids.tolist()
    model.save_pretrained(tmp_path)  # In mid-run, it writes the float32 masters.
    amp.export()
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict()
    )
