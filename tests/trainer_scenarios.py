"""Tiny models, data and Trainers, for the tests of ampbridge_torch.huggingface and their replicas."""

import torch
import transformers

from ampbridge import DynamicScale, Policy
from ampbridge_torch.huggingface import Trainer

STOCK = transformers.Trainer
FLOAT32 = Policy("float32")
SCALED = Policy("float16", level="O2", loss_scale=DynamicScale(2**10, growth_interval=3))
TOKENS = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}


def language_model(seed=0, dropout=0.0):
    """Its loss is divided by the `num_items_in_batch` that the Trainer passes."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(attention_dropout=dropout, tie_word_embeddings=True, **sizes, **TOKENS)
    return transformers.LlamaForCausalLM(config)


def with_lora(seed=0, dropout=0.0):
    import peft  # Most replicas need not wait for it.

    base = language_model(dropout=dropout)
    torch.manual_seed(seed)
    return peft.get_peft_model(base, peft.LoraConfig(r=2, lora_dropout=dropout, task_type="CAUSAL_LM"))


class Plain(torch.nn.Module):
    """Its loss is the mean of one micro-batch."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.head = torch.nn.Embedding(32, 8), torch.nn.Linear(8, 32)

    def forward(self, input_ids, labels=None):
        logits = self.head(self.embedding(input_ids))
        return {"loss": torch.nn.functional.cross_entropy(logits.mT, labels), "logits": logits}


def rows(count=14):
    """They have from two to eight labels each."""
    tokens = torch.randint(2, 32, (count, 8), generator=torch.Generator().manual_seed(0), device="cpu")
    labels = [[*row[: 2 + i * 5 % 7], *[-100] * 8][:8] for i, row in enumerate(tokens.tolist())]
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens.tolist(), labels, strict=True)]


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    """With `rows()`, an epoch has seven micro-batches."""
    usual = {"per_device_train_batch_size": 2, "num_train_epochs": 2, "learning_rate": 0.01}
    usual |= {"adam_epsilon": 1e-4}  # The default magnifies the rounding of gradients that are almost 0.
    quiet = {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    return kind(str(folder), **usual | quiet | changes)


def build(kind, model, args, **keywords):
    trainer = kind(model, args, **{"train_dataset": rows(), "eval_dataset": rows(4)} | keywords)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def ours(model, folder, policy=FLOAT32, *callbacks, **changes):
    return build(Trainer, model, arguments(folder, **changes), policy=policy, callbacks=list(callbacks))


def trained(trainer, *checkpoint):
    trainer.train(*checkpoint)
    return trainer


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry and "train_loss" not in entry]


def weights(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def assert_trained_alike(trainer, reference):
    """To within float32's rounding, since the two sum their gradients in different orders."""
    assert trainer.state.global_step == reference.state.global_step > 0
    assert logged(trainer, "learning_rate") == logged(reference, "learning_rate")
    for name in ("loss", "grad_norm", "eval_loss"):
        torch.testing.assert_close(logged(trainer, name), logged(reference, name), rtol=1e-5, atol=0)
    torch.testing.assert_close(weights(trainer.model), weights(reference.model), rtol=1e-5, atol=1e-6)


class Overflow(transformers.TrainerCallback):
    """Makes the gradients of these steps infinite, counting from 1."""

    def __init__(self, *steps):
        self.steps = steps

    def on_train_begin(self, args, state, control, model, **others):
        def spoil(module, inputs, output):
            if output.requires_grad and state.global_step + 1 in self.steps:
                output.register_hook(lambda gradient: gradient * torch.inf)

        self.hook = model.get_output_embeddings().register_forward_hook(spoil)

    def on_train_end(self, args, state, control, **others):
        self.hook.remove()


def callback(**events):
    """A callback from functions of the state, the control and the model."""

    def method(function):
        def call(self, args, state, control, model, **others):
            function(state, control, model)

        return call

    return type("Callback", (transformers.TrainerCallback,), {k: method(v) for k, v in events.items()})()


def prepared(accelerator, scheduler_is_prepared=True):
    """Otherwise the scheduler is made from the prepared optimizer."""
    model = Plain()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    if scheduler_is_prepared:
        return accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))
    model, optimizer = accelerator.prepare(model, optimizer)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
