"""Train an unmodified Flax NNX model in float16, with batch norm and dropout, and evaluate it under autocast."""

import jax
import numpy as np
import optax
from flax import nnx

import ampbridge


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden, self.norm = nnx.Linear(16, 64, rngs=rngs), nnx.BatchNorm(64, momentum=0.9, rngs=rngs)
        self.dropout, self.head = nnx.Dropout(0.1, rngs=rngs), nnx.Linear(64, 4, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


rng = np.random.default_rng(0)
truth = rng.normal(size=(16, 4))


def batch(size: int) -> tuple[np.ndarray, np.ndarray]:
    x = rng.normal(size=(size, 16)).astype(np.float32)
    return x, (x @ truth).argmax(axis=1)


def loss_fn(x: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()


model = Classifier(nnx.Rngs(0))
amp = ampbridge.MixedPrecision(model, ampbridge.optim.AdamW(3e-3), ampbridge.Policy("float16", clip_norm=1.0))
step, logger = amp.compile(loss_fn), ampbridge.Logger(every=25)
for _ in range(300):
    logger.log(step(*batch(128)), samples=128)

model.eval()
x, labels = batch(1024)
with amp.autocast():
    logits = nnx.jit(lambda model, x: model(x))(model, x)
print(f"accuracy {np.mean(np.argmax(logits, axis=1) == labels):.2f}")
