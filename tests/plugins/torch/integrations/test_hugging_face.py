import copy

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from ampbridge import MixedPrecision, Policy, SettingError, optim
from ampbridge_torch.private.compiler import can_trace_autograd
from support import assert_example_learns
from torch_masks import assert_alike, seeded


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
    loaded = AutoModelForCausalLM.from_pretrained(
        tmp_path, use_kernels=False
    )  # On a GPU it would download some.
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def tiny(kind="gpt2", **settings):
    sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        kind, intermediate_size=32, bos_token_id=0, eos_token_id=0, **sizes, **settings
    )
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_a_seed_gives_both_kinds_of_attention_the_same_masks_also_when_they_are_recomputed(kind):
    config, ids = tiny(kind).config, torch.randint(32, (3, 6))
    present, direction = torch.arange(6) < torch.tensor([[6], [4], [5]]), torch.randn(3, 6, 16)
    found = []
    for attention, reentrant in (("eager", None), ("sdpa", None), ("eager", False), ("sdpa", True)):
        torch.manual_seed(0)
        model = AutoModel.from_config(copy.deepcopy(config), attn_implementation=attention).train()
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        amp = seeded(model)
        with amp.autocast():
            output = model(ids, attention_mask=present, use_cache=False).last_hidden_state
            amp.backward((output * direction).sum())
        found.append((output, amp.gradients()))
    for output, gradients in found[1:]:
        assert_alike(output, found[0][0])
        torch.testing.assert_close(gradients, found[0][1])
    assert (model.eval()(ids, attention_mask=present).last_hidden_state - output).abs().max() > 0.1


def batch_of(first=1):
    ids = torch.arange(first, first + 12).view(1, 12)
    return {"input_ids": ids, "labels": ids}


@pytest.mark.parametrize("mode", ["eager", "compile"])
def test_a_model_is_its_own_loss_function(mode):
    model = tiny("llama")
    amp, expected = MixedPrecision(model, optim.SGD(0.1), Policy("float32")), model(**batch_of())
    options = {"backend": "eager", "fullgraph": can_trace_autograd()} if mode == "compile" else {}
    report = amp.compile(model, mode, **options)(**batch_of(), use_cache=False)
    torch.testing.assert_close((report.loss, report.extras.logits), (expected.loss, expected.logits))
    assert not report.extras["logits"].requires_grad
    assert amp.step(model, **batch_of()).loss < report.loss
    with pytest.raises(SettingError, match="labels"):
        amp.step(model, input_ids=batch_of()["input_ids"])


@pytest.mark.parametrize("kind", ["gpt2", "llama"], ids=["tied", "untied"])
@pytest.mark.parametrize("own", [False, True], ids=["neutral", "fused"])
def test_the_vocabulary_grows_in_mid_run(kind, own, tmp_path):
    model = tiny(kind)
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, fused=True) if own else optim.AdamW(0.02)
    amp = MixedPrecision(model, optimizer, Policy("bfloat16", level="O2"))
    for _ in range(3):
        amp.step(model, **batch_of())
    model.resize_token_embeddings(4096, mean_resizing=False)
    head = model.get_output_embeddings().weight
    before = head.detach().clone()
    first = amp.step(model, **batch_of(4000)).loss
    # From zero moments, with its own bias correction, Adam's first step is the learning rate itself.
    assert (head - before)[4001:4012].abs().median().item() == pytest.approx(0.02, rel=0.01)
    assert [amp.step(model, **batch_of(4000)).loss for _ in range(15)][-1] < first / 2
    amp.save(tmp_path / "run")
    amp.export()


@pytest.mark.parametrize(
    ("base", "dtype", "level"),
    [("bfloat16", "bfloat16", "O1"), ("float16", "float16", "O2"), ("bfloat16", "float16", "O2")],
)
def test_lora_trains_on_a_half_base_which_is_never_copied(base, dtype, level, tmp_path):
    def started():
        torch.manual_seed(0)
        settings = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(tiny("llama").to(getattr(torch, base)), settings)
        return model, MixedPrecision(model, optim.AdamW(1e-3), Policy(dtype, level=level, loss_scale=128))

    model, amp = started()
    frozen = {
        n: (p.data_ptr(), p.dtype, p._version) for n, p in model.named_parameters() if not p.requires_grad
    }
    plain, expected = copy.deepcopy(model).float(), []
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-3)
    for _ in range(10):
        optimizer.zero_grad()
        expected.append(plain(**batch_of()).loss)
        expected[-1].backward()
        optimizer.step()
    expected = [loss.item() for loss in expected]
    losses = [float(amp.step(model, **batch_of()).loss) for _ in range(10)]
    assert losses == pytest.approx(expected, abs=(expected[0] - expected[-1]) / 10)
    assert all(
        "lora" in key or key.startswith(("header", "scale", "counter"))
        for key in amp.state_dict(frozen=False)
    )
    amp.save(tmp_path / "adapter", frozen=False)
    other, resumed = started()
    resumed.load(tmp_path / "adapter")
    assert resumed.step(other, **batch_of()).loss == amp.step(model, **batch_of()).loss
    amp.export()
    assert frozen == {
        n: (p.data_ptr(), p.dtype, p._version) for n, p in model.named_parameters() if n in frozen
    }


@pytest.mark.parametrize(("dtype", "kept"), [("float16", torch.float32), ("bfloat16", torch.bfloat16)])
def test_the_layers_that_a_model_keeps_in_float32_are_denied(dtype, kept):
    sizes = {"vocab_size": 32, "d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    model, seen = (
        AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model("t5", decoder_start_token_id=0, **sizes)),
        {},
    )
    for name, layer in model.encoder.block[0].layer[1].DenseReluDense.named_children():
        layer.register_forward_hook(lambda _, inputs, output, name=name: seen.update({name: output.dtype}))
    MixedPrecision(model, optim.SGD(), Policy(dtype, level="O2")).step(model, **batch_of())
    assert (seen["wi"], seen["wo"]) == (getattr(torch, dtype), kept)
