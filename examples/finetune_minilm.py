"""Fine-tune a pretrained Hugging Face model in float16. Needs `pip install transformers`."""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import ampbridge

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = {
    "weather": [
        "Rain is due by noon.",
        "A cold wind blew all night.",
        "The fog lifted late.",
        "It may snow.",
    ],
    "cooking": ["Stir the sauce slowly.", "Bake it for an hour.", "Add salt and pepper.", "Chop two onions."],
    "travel": [
        "The train leaves at six.",
        "We missed our flight.",
        "Book a room by the port.",
        "Pack light.",
    ],
}

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=len(TOPICS)).to(device).train()
sentences = [sentence for examples in TOPICS.values() for sentence in examples]
inputs = AutoTokenizer.from_pretrained(NAME)(sentences, padding=True, return_tensors="pt").to(device)
labels = torch.tensor(
    [topic for topic, examples in enumerate(TOPICS.values()) for _ in examples], device=device
)


def loss_fn(inputs, labels):
    return model(**inputs, labels=labels).loss


policy = ampbridge.Policy("float16", level="O2", clip_norm=1.0)
optimizer = ampbridge.optim.AdamW(lr=3e-4, spare_norms_and_biases=True)
amp = ampbridge.MixedPrecision(model, optimizer, policy, scheduler=ampbridge.optim.WarmupCosine(2, 60))
logger = ampbridge.Logger(every=3)
for _ in range(30):
    logger.log(amp.step(loss_fn, inputs, labels), samples=len(labels))
amp.export()

right = model.eval()(**inputs).logits.argmax(-1) == labels
print(f"{int(right.sum())} of {len(labels)} training sentences are classified correctly")
