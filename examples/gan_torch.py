"""A small GAN in float16. One run holds both networks, and each step updates one of them."""

import torch
from torch import nn
from torch.nn.functional import softplus

import ampbridge

torch.manual_seed(0)
CENTRE, SPREAD = torch.tensor([2.0, -1.0]), 0.5


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 32), nn.LeakyReLU(0.2), nn.Linear(32, 32), nn.LeakyReLU(0.2), nn.Linear(32, outputs)
    )


generator, critic = network(4, 2), network(2, 1)
for_generator = torch.optim.Adam(generator.parameters(), 1e-3, betas=(0.5, 0.999))
for_critic = torch.optim.Adam(critic.parameters(), 2e-3, betas=(0.5, 0.999))


def critic_loss(real, noise):
    return softplus(-critic(real)).mean() + softplus(critic(generator(noise).detach())).mean()


def generator_loss(noise):
    return softplus(-critic(generator(noise))).mean()


policy = ampbridge.Policy("float16", ema_decay=0.99)
amp = ampbridge.MixedPrecision([generator, critic], [for_generator, for_critic], policy)
for step in range(601):
    amp.step(critic_loss, CENTRE + SPREAD * torch.randn(64, 2), torch.randn(64, 4), optimizer=for_critic)
    amp.step(generator_loss, torch.randn(64, 4), optimizer=for_generator)
    if step % 150 == 0:
        with amp.averaged(), torch.no_grad():
            samples = generator(torch.randn(1000, 4))
        print(
            f"step {step}  distance {(samples.mean(0) - CENTRE).norm():.3f}  spread {samples.std(0).mean():.3f}"
        )
amp.export(averaged=True)
