"""The tutorial's backend with one deliberate mistake in each mode but `right`."""

import dataclasses
import os
from contextlib import nullcontext

import numpy as np

import tinynet
from ampbridge.backend import hookimpl
from ampbridge_tiny import Tiny, TinyWorkloads
from ampbridge_tiny.backend import TinyBackend
from ampbridge_tiny.testing import TinyTrainer


class NoRounding(TinyBackend):
    def autocast(self, casting):
        return super().autocast(dataclasses.replace(casting, dtype="float32"))


class NoMasters(TinyBackend):
    def run(self, work):
        fields = work()
        for weight in self.weights:
            weight.stored.write(self.ops.round_half(weight.stored.read(), "float16"))
        return fields


class NoUnscale(TinyBackend):
    def run_update(self, update, inputs):
        return update({**inputs, "divisor": np.float32(1)})


class LateGrowth(TinyBackend):
    def cell(self, name, shape, dtype, fill=0):
        cell = super().cell(name, shape, dtype, fill)
        if name == "scale/streak":
            write = cell.write
            cell.write = lambda value: write(-1 if value == 0 and cell.read() != -1 else value)
        return cell


class UpdatesOnOverflow(TinyBackend):
    def backward(self, *arguments):
        return [np.nan_to_num(g, posinf=65504, neginf=-65504) for g in super().backward(*arguments)]


class Raises(TinyBackend):
    def run(self, work):
        raise ArithmeticError("no luck")


class Crashes(TinyBackend):
    def run(self, work):
        os._exit(9)


MISTAKES = {
    "right": TinyBackend,
    "no_rounding": NoRounding,
    "no_masters": NoMasters,
    "no_unscale": NoUnscale,
    "late_growth": LateGrowth,
    "updates_on_overflow": UpdatesOnOverflow,
    "raises": Raises,
    "crashes": Crashes,
}


class Wrong(Tiny):
    name = "wrong"
    modes = tuple(MISTAKES)
    chosen = TinyBackend

    def is_model(self, candidate):
        return isinstance(candidate, tinynet.Model)

    def backend(self, models, policy):
        return Wrong.chosen(models, policy)


class WrongWorkloads(TinyWorkloads):
    backend = "wrong"

    def trainer(self, workload, mode, thorough):
        Wrong.chosen = MISTAKES[mode]
        return nullcontext(TinyTrainer(workload, "right"))


@hookimpl
def ampbridge_framework():
    return Wrong()


@hookimpl
def ampbridge_workloads():
    return WrongWorkloads()
