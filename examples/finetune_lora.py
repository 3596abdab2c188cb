"""Fine-tune distilgpt2 with LoRA in Hugging Face's Trainer. Needs the extra `huggingface`, and peft."""

import tempfile
from importlib.resources import files

import peft
import torch
import transformers

import ampbridge
from ampbridge_torch.huggingface import Trainer

NAME, LENGTH = "distilbert/distilgpt2", 64

transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
text = (files("ampbridge.equivalence") / "data" / "opticks.txt").read_text()  # by Isaac Newton
tokens = tokenizer(" ".join(text.split()), verbose=False).input_ids
pieces = [tokens[start : start + LENGTH] for start in range(0, len(tokens) - LENGTH, LENGTH)]
rows = [{"input_ids": piece, "labels": piece} for piece in pieces]

lora = peft.LoraConfig(r=8, lora_alpha=32, fan_in_fan_out=True, task_type="CAUSAL_LM")
model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(NAME), lora)
args = transformers.TrainingArguments(
    tempfile.mkdtemp(prefix="distilgpt2-lora-"),
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    num_train_epochs=2,
    learning_rate=2e-3,
    warmup_steps=3,
    logging_steps=4,
    save_strategy="epoch",
    disable_tqdm=True,
    use_cpu=not torch.cuda.is_available(),
)
policy = ampbridge.Policy("float16")
trainer = Trainer(model, args, train_dataset=rows[:-8], eval_dataset=rows[-8:], policy=policy)

before = trainer.evaluate()["eval_loss"]
trainer.train()
print(f"The held-out loss went from {before:.3f} to {trainer.evaluate()['eval_loss']:.3f}")
trainer.save_model()
print(f"The adapter is in {args.output_dir}")

prompt = tokenizer("The Rays of Light", return_tensors="pt").to(model.device)
with trainer.amp.autocast():
    generated = model.generate(**prompt, max_new_tokens=24, pad_token_id=tokenizer.eos_token_id)
print(tokenizer.decode(generated[0]))
