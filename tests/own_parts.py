"""Encoders and terms as a user would write them."""

import torch
from torch import nn


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        return self.factor * x


def awkward_encoder(shape):
    """A frozen backbone, a scalar parameter, BatchNorm and Dropout."""
    backbone = nn.Linear(torch.Size(shape).numel(), 20).requires_grad_(False)
    head = [nn.BatchNorm1d(20), nn.Dropout(0.3), nn.Linear(20, 18), Scale()]
    return nn.Sequential(nn.Flatten(), backbone, *head)


def convolution(shape):
    layers = nn.Sequential(nn.Conv2d(shape[0], 2, 16, 16), nn.Flatten())
    return layers.to(torch.float64, memory_format=torch.channels_last)


def embedding(shape):
    return nn.Sequential(nn.Embedding(4, 3), nn.Flatten())


class Recorder(nn.Module):
    def __init__(self, shape):
        super().__init__()

    def forward(self, x):
        self.seen = x
        return x.new_zeros(len(x), 1, dtype=torch.float32)


class InverseDynamics(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.memory = nn.GRU(2 * sizes.features, sizes.action)

    def forward(self, world, steps):
        self.seen = steps
        guess, _ = self.memory(torch.cat([steps.features[:-1], steps.features[1:]], -1))
        return (guess - steps.last_action[1:]).square().sum(-1) * ~steps.is_first[1:]


class FeatureSize(nn.Module):
    def __init__(self, sizes):
        super().__init__()

    def forward(self, world, steps):
        return steps.features.square().mean()


class Overflow(FeatureSize):
    def forward(self, world, steps):
        return torch.inf * super().forward(world, steps)


class Number(FeatureSize):
    def forward(self, world, steps):
        return 1.0


def no_module(shape):
    return torch.relu


def unflattened(shape):
    return nn.Conv2d(3, 2, 3)


def too_narrow(shape):
    return nn.Linear(2, 2)
