"""Training beside transformers' own Trainer, and beside a loop written by hand."""

import dataclasses
import inspect
import re

import pytest
import torch
import transformers

from ampbridge import AmpError, AmpWarning, MixedPrecision, Policy, SettingError, TrainingAborted
from ampbridge_torch.huggingface import Trainer, TrainerMixin
from support import ROOT, output_of
from trainer_scenarios import (
    FLOAT32,
    SCALED,
    STOCK,
    TOKENS,
    Overflow,
    Plain,
    arguments,
    assert_same_bits,
    assert_trained_alike,
    build,
    callback,
    language_model,
    logged,
    ours,
    rows,
    trained,
    weights,
    with_lora,
)

pytestmark = pytest.mark.cpu
WINDOWS = {"gradient_accumulation_steps": 3, "warmup_steps": 2, "weight_decay": 0.1, "max_grad_norm": 0.7}


def both(folder, make=language_model, changes=(), keywords=lambda model: {}, kinds=(Trainer, STOCK)):
    for kind in kinds:
        model = make()
        yield trained(build(kind, model, arguments(folder, **WINDOWS | dict(changes)), **keywords(model)))


def summed_loss(outputs, labels, num_items_in_batch):
    return torch.nn.functional.cross_entropy(outputs.logits.mT, labels, reduction="sum") / num_items_in_batch


def own_optimizer(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return {"optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5))}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows())


PLATEAU = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps", "warmup_steps": 0}
PLATEAU |= {"lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5}}
CASES = {
    "tokens counted": {},
    "tokens not counted": {"make": Plain},
    "no windows or clipping": {"changes": {"gradient_accumulation_steps": 1, "max_grad_norm": 0}},
    "label smoothing": {"changes": {"label_smoothing_factor": 0.1}},
    "compute_loss_func": {"keywords": lambda model: {"compute_loss_func": summed_loss}},
    "optimizers": {"keywords": own_optimizer},
    "plateau": {"changes": PLATEAU},
    "lora, recomputed": {
        "make": lambda: with_lora(dropout=0.2),
        "changes": {"activation_checkpointing": True},
    },
    "a stream": {"changes": {"max_steps": 5}, "keywords": lambda model: {"train_dataset": Stream()}},
    "adafactor": {"changes": {"optim": "adafactor"}},
    "neftune": {"changes": {"neftune_noise_alpha": 5}},
}
LONG = ("a stream", "adafactor", "neftune")


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.long] if case in LONG else []) for case in CASES]
)
def test_float32_gives_what_the_stock_trainer_gives(case, tmp_path):
    assert_trained_alike(*both(tmp_path, **CASES[case]))


@pytest.mark.long
def test_a_compiled_model_trains_alike_and_in_the_policys_precision(tmp_path):
    assert_trained_alike(*both(tmp_path, changes={"torch_compile_backend": "aot_eager"}))
    changes = {"max_steps": 1, "train_sampling_strategy": "sequential", "torch_compile_backend": "aot_eager"}
    half, full = (logged(trained(ours(Plain(), tmp_path, p, **changes)), "loss") for p in (SCALED, FLOAT32))
    twin = torch.compile(Plain(), backend="aot_eager")
    with MixedPrecision(twin, torch.optim.SGD(twin.parameters()), SCALED).autocast():
        assert half == [twin(**transformers.default_data_collator(rows()[:2]))["loss"].item()] != full


class OwnLoss:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).logits.square().mean()


class OwnStep:
    def training_step(self, model, inputs, num_items_in_batch=None):
        outputs = model.train()(**inputs)
        self.accelerator.backward(outputs.loss, retain_graph=True)
        self.accelerator.backward(outputs.logits.square().mean())
        return outputs.loss.detach()


@pytest.mark.parametrize("methods", [OwnLoss, OwnStep])
def test_a_subclasss_own_methods_train_alike(methods, tmp_path):
    kinds = [type("Own", (methods, base), {}) for base in (Trainer, STOCK)]
    assert_trained_alike(*both(tmp_path, kinds=kinds))


def test_training_twice_and_model_init_follow_the_stock_trainer(tmp_path):
    assert_trained_alike(*map(trained, both(tmp_path)))
    anew = both(tmp_path, lambda: None, keywords=lambda model: {"model_init": lambda: language_model(1)})
    assert_trained_alike(*map(trained, anew))


@pytest.mark.parametrize(
    "policy",
    [
        SCALED,
        Policy("bfloat16", ema_decay=0.5),
        Policy("bfloat16", level="O2", master_weights=False),
        pytest.param(Policy("float16", loss_scale=128), marks=pytest.mark.long),
        pytest.param(Policy("bfloat16", level="O2", arithmetic="exact"), marks=pytest.mark.long),
    ],
)
def test_half_precision_gives_the_bits_of_a_loop(policy, tmp_path):
    policy = dataclasses.replace(policy, accumulate=2, clip_norm=0.5)
    model, twin = Plain(), Plain()
    args = arguments(tmp_path, num_train_epochs=1, train_sampling_strategy="sequential")
    trainer = trained(build(Trainer, model, args, policy=policy, **own_optimizer(model)))
    optimizer, scheduler = own_optimizer(twin)["optimizers"]
    amp = MixedPrecision(twin, optimizer, policy, scheduler=scheduler)
    for start in range(0, 14, 2):
        amp.step(twin, **transformers.default_data_collator(rows()[start : start + 2]))
    assert logged(trainer, "grad_norm")[-1] == pytest.approx(float(amp.flush().grad_norm), rel=0, abs=0)
    assert_same_bits(trainer.amp.master_weights(), amp.master_weights())
    if policy.ema_decay:
        assert_same_bits(trainer.amp.averaged_weights(), amp.averaged_weights())


@pytest.mark.long
def test_recomputation_changes_no_bit_in_half_precision(tmp_path):
    plain = trained(ours(with_lora(dropout=0.2), tmp_path, SCALED, max_steps=4))
    again = trained(
        ours(with_lora(dropout=0.2), tmp_path, SCALED, max_steps=4, activation_checkpointing=True)
    )
    assert_same_bits(weights(again.model), weights(plain.model))


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
def test_a_skipped_step_is_logged_and_holds_the_weights_and_the_schedule(tmp_path):
    seen = []
    watcher = callback(on_step_end=lambda state, control, model: seen.append(weights(model)))
    trainer = trained(ours(language_model(), tmp_path, SCALED, Overflow(1, 3), watcher, max_steps=6))
    assert logged(trainer, "skipped_steps") == [1, 1, 2, 2, 2, 2]
    assert logged(trainer, "loss_scale") == [512, 512, 256, 256, 256, 512]
    assert logged(trainer, "learning_rate") == pytest.approx([0.01 * n / 6 for n in (6, 6, 5, 5, 4, 3)])
    assert_same_bits(seen[0], weights(language_model()))
    assert_same_bits(seen[2], seen[1])


def test_the_alarms_of_the_last_step_are_raised(tmp_path):
    def train(on_stuck):
        policy = dataclasses.replace(SCALED, stuck_after=2, on_stuck=on_stuck)
        ours(language_model(), tmp_path, policy, Overflow(2, 3), max_steps=3, logging_strategy="no").train()

    with pytest.warns(AmpWarning, match="stuck"):
        train("warn")
    with pytest.raises(TrainingAborted, match="stuck"):
        train("raise")


# Callbacks


def test_callbacks_see_and_edit_what_they_do_under_the_stock_trainer(tmp_path):
    def watching(model):
        def note(state, control, model):
            records[-1].append([weights(model), {n: p.grad.clone() for n, p in model.named_parameters()}])

        def edit(state, control, model):
            note(state, control, model)
            model.model.norm.weight.grad.zero_()

        records.append([])
        return {"callbacks": [callback(on_pre_optimizer_step=edit, on_optimizer_step=note)]}

    records = []
    assert_trained_alike(*both(tmp_path, keywords=watching))
    assert len(records[0]) == 12
    torch.testing.assert_close(*records, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("master_weights", [True, False])
def test_callbacks_see_unscaled_gradients_and_a_skip_as_nan(master_weights, tmp_path):
    def edit(state, control, model):
        norms.append(float(torch.cat([p.grad.float().flatten() for p in model.parameters()]).norm()))
        model.lm_head.weight.grad.zero_()

    norms, policy = [], dataclasses.replace(SCALED, master_weights=master_weights)
    model, callbacks = language_model().half().float(), (Overflow(2), callback(on_pre_optimizer_step=edit))
    before = model.lm_head.weight.detach().clone()
    trainer = trained(ours(model, tmp_path, policy, *callbacks, max_steps=3, max_grad_norm=0))
    assert norms[::2] == pytest.approx(logged(trainer, "grad_norm")[::2], rel=2**-10)
    assert norms[1] != norms[1]
    assert_same_bits(model.lm_head.weight.float(), before)


def first_batch():
    return transformers.default_data_collator(rows(2))


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def test_diagnose_works_before_during_and_after_training_and_keeps_the_gradients(tmp_path):
    def diagnose(*_):
        before = gradients(model)
        causes.append(trainer.amp.diagnose(model, **first_batch()).cause)
        assert_same_bits(gradients(model), before)

    causes, model = [], Plain()
    trainer = ours(model, tmp_path, SCALED, callback(on_optimizer_step=diagnose), max_steps=1)
    diagnose()
    trainer.train()
    diagnose()
    assert causes == [None] * 3


@pytest.mark.long
@pytest.mark.parametrize("master_weights", [True, False])
@pytest.mark.parametrize(("method", "dropout"), [("diagnose", 0.1), ("inspect_gradients", 0.0)])
def test_looking_at_a_batch_in_callbacks_changes_no_bit_of_the_run(method, dropout, master_weights, tmp_path):
    """Only `diagnose` puts the random generators back."""

    def look(state, control, model):
        getattr(trainer.amp, method)(model, **first_batch())

    def refused(*event):
        with pytest.raises(AmpError, match=f"amp.{method} cannot run in on_pre_optimizer_step"):
            look(*event)

    def make(**events):
        steps = {"max_steps": 3, "gradient_accumulation_steps": 2}
        return ours(language_model(0, dropout), tmp_path, policy, Overflow(2), callback(**events), **steps)

    policy = dataclasses.replace(SCALED, master_weights=master_weights)
    reference = trained(make(on_optimizer_step=lambda *_: None))
    events = dict.fromkeys(("on_substep_end", "on_optimizer_step", "on_step_end"), look)
    trainer = make(on_pre_optimizer_step=refused, **events)
    trainer.train()
    assert logged(trainer, "skipped_steps") == [0, 1, 1]
    assert_same_bits(weights(trainer.model), weights(reference.model))


@pytest.mark.long
def test_diagnose_works_after_a_callback_has_raised_on_a_skipped_step(tmp_path):
    def stop(*_):
        raise FloatingPointError

    trainer = ours(language_model(), tmp_path, SCALED, Overflow(1), callback(on_optimizer_step=stop))
    with pytest.raises(FloatingPointError):
        trainer.train()
    trainer.pop_callback(Overflow).hook.remove()
    assert trainer.amp.diagnose(trainer.model, **first_batch()).cause is None


def test_early_stopping_and_the_best_model_follow_the_stock_trainer(tmp_path):
    changes = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "greater_is_better": True}
    changes |= {"load_best_model_at_end": True}
    stopping = lambda model: {"callbacks": [transformers.EarlyStoppingCallback(2)]}  # noqa: E731
    trainer, reference = both(tmp_path, changes=changes, keywords=stopping)
    assert trainer.state.best_global_step < trainer.state.global_step < trainer.state.max_steps
    assert_trained_alike(trainer, reference)


def test_a_stop_in_the_middle_of_a_window_waits_for_its_end(tmp_path):
    stop = callback(on_substep_end=lambda state, control, model: setattr(control, "should_epoch_stop", True))
    trainer = trained(ours(Plain(), tmp_path, FLOAT32, stop, **WINDOWS))
    assert (trainer.state.global_step, trainer.amp.accumulated) == (2, 0)


def test_training_can_start_again_after_an_interrupt_before_an_update(tmp_path):
    class Interrupted(Trainer):
        def floating_point_ops(self, inputs):
            if interrupts and self.accelerator.sync_gradients:
                raise interrupts.pop()
            return 0

    interrupts = [KeyboardInterrupt()]
    trainer = build(Interrupted, language_model(), arguments(tmp_path, **WINDOWS), policy=SCALED)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    reference = trained(ours(language_model(), tmp_path, SCALED, **WINDOWS))
    assert_same_bits(weights(trained(trainer).model), weights(reference.model))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda trainer, loss: loss.backward(), "accelerator.backward"),
        (lambda trainer, loss: trainer.accelerator.clip_grad_norm_([], 1), "max_grad_norm"),
    ],
)
def test_a_training_step_that_goes_around_the_run_is_refused(fault, message, tmp_path):
    class Faulty(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            fault(self, model(**inputs)["loss"])

    with pytest.raises(SettingError, match=message):
        build(Faulty, Plain(), arguments(tmp_path)).train()


# Evaluation, and the run outside of training


def output_types(layer):
    types = set()
    layer.register_forward_hook(lambda module, inputs, output: types.add(output.dtype))
    return types


@pytest.mark.parametrize("frozen", [False, True])
def test_evaluation_runs_under_the_policy_without_training_and_changes_nothing(frozen, tmp_path):
    model = language_model().requires_grad_(not frozen)
    before, types = weights(model), output_types(model.lm_head)
    trainer = ours(model, tmp_path, Policy("bfloat16", level="O2", master_weights=False))
    loss, predictions = trainer.evaluate()["eval_loss"], trainer.predict(rows(4)).predictions
    assert (types, predictions.dtype) == ({torch.bfloat16}, "float32")
    assert_same_bits(weights(model), before)
    assert {parameter.requires_grad for parameter in model.parameters()} == {not frozen}
    assert loss == pytest.approx(build(STOCK, model, arguments(tmp_path)).evaluate()["eval_loss"], rel=2**-8)


def test_a_subclasss_own_steps_run_under_the_policy(tmp_path):
    class Own(OwnStep, Trainer):
        def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
            return model(**inputs).loss.detach(), None, None

    model = language_model()
    types = output_types(model.lm_head)
    trained(build(Own, model, arguments(tmp_path, max_steps=1, eval_strategy="steps"), policy=SCALED))
    assert types == {torch.float16}


def test_a_seq2seq_trainer_generates_under_the_policy_before_and_after_training(tmp_path):
    class Seq2Seq(TrainerMixin, transformers.Seq2SeqTrainer):
        pass

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    config = transformers.T5Config(decoder_start_token_id=0, **sizes, **TOKENS)
    model, data = (
        transformers.T5ForConditionalGeneration(config),
        [{"input_ids": [5], "labels": [7, 9, 1]}] * 2,
    )
    changes = {"predict_with_generate": True, "generation_max_length": 4, "max_steps": 25, "bf16": True}
    args = arguments(tmp_path, transformers.Seq2SeqTrainingArguments, learning_rate=0.05, **changes)
    trainer, types = build(Seq2Seq, model, args, train_dataset=data), output_types(model.lm_head)
    assert trainer.predict(data).predictions[0, 1:4].tolist() != [7, 9, 1]
    assert trained(trainer).predict(data).predictions[0, 1:4].tolist() == [7, 9, 1]
    assert types == {torch.bfloat16}


def test_the_run_serves_before_and_after_training_and_a_second_trainer_takes_over(tmp_path):
    model, batch = language_model(), transformers.default_data_collator(rows(2))
    first = ours(model, tmp_path, SCALED, max_steps=2)
    assert "embed_tokens" in str(first.amp.inspect_gradients(model, **batch))
    reference = trained(ours(language_model(), tmp_path, SCALED, max_steps=2))
    assert_same_bits(weights(trained(first).model), weights(reference.model))
    run = first.amp
    assert "embed_tokens" in str(run.inspect_gradients(model, **batch))
    trained(ours(model, tmp_path, Policy("bfloat16", level="O2", master_weights=False), max_steps=2))
    assert not run.is_running
    types = output_types(model.lm_head)
    first.evaluate()
    assert (types, model.dtype) == ({torch.float16}, torch.float32)
    with pytest.raises(AmpError, match="inside train"):
        first.training_step(model, batch)


@pytest.mark.long
def test_the_pretrained_example_learns(tmp_path):
    output = output_of(ROOT / "examples" / "finetune_lora.py", env={"TMPDIR": str(tmp_path)})
    before, after = map(float, re.search(r"went from (\S+) to (\S+)", output).groups())
    assert after < before - 0.3


def test_the_signatures_are_the_stock_trainers():
    *stock, added = inspect.signature(Trainer).parameters.values()
    assert stock == list(inspect.signature(STOCK).parameters.values())
    assert (added.name, added.kind) == ("policy", added.KEYWORD_ONLY)
    assert inspect.signature(Trainer.train) == inspect.signature(STOCK.train)
    with pytest.raises(SettingError, match="must come before"):
        type("Backwards", (STOCK, TrainerMixin), {})
