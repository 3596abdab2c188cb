"""`copy_weights`. It is right or loud: all is checked and warned of, and a failure leaves the target as it was."""

import os
from collections.abc import Mapping
from typing import Any

from ampbridge.layouts.differences import ambiguities, differences, guesses, warn
from ampbridge.layouts.pairing import pair_pieces
from ampbridge.layouts.pairs import Pairing
from ampbridge.porting.carrying import Cargo
from ampbridge.porting.example import copy_by_example
from ampbridge.porting.subjects import Subject
from ampbridge.porting.weight_files import WeightFile
from ampbridge.spec.errors import SettingError

_CURE = "Pass example=(inputs,), which pairs them as they run and checks the outputs, or name them in the mapping."


def copy_weights(
    source: Any,
    target: Any,
    mapping: Mapping[Any, Any] | Pairing | None = None,
    *,
    example: Any = None,
    layout: str | None = None,
) -> Pairing:
    """Copy weights and running statistics between equivalent models, of the same framework or not.

    Built-in layers are converted between the frameworks' layouts. Settings that differ, such as a norm's
    epsilon, are warned of, and so are layers that only their order has paired. If it fails, nothing is copied.

    Args:
        source: A model, a list of models, a MixedPrecision, which stands for its master weights, or the path of
            a safetensors file. A list of paths is one file's shards.
        target: A model, a list of models or a MixedPrecision, to copy into.
        mapping: Pairs that cannot be found by name or order. It takes the name of a layer or tensor of the
            source to one of the target, to a list of names to split it among, to `(name, "transposed")`, or to
            None to leave it out. Its key None lists names of the target to leave as they are. A pairing that
            this function has returned is a mapping too.
        example: The source's inputs, as a tuple or a dict of NumPy arrays. Layers are then paired in the order in
            which they run, and the outputs must agree.
        layout: How a file that another program wrote stores its layers, if the file does not tell: `torch`,
            `paddle` or `keras`.

    Returns:
        The pairing. Print it to see which tensor went where.

    Example:
        >>> import torch
        >>> from ampbridge import copy_weights
        >>> source, target = torch.nn.Linear(4, 2), torch.nn.Sequential(torch.nn.Linear(4, 2))
        >>> len(copy_weights(source, target).pairs), torch.equal(source.weight, target[0].weight)
        (2, True)
    """
    paths = source if isinstance(source, list | tuple) and source else [source]
    if all(isinstance(path, str | os.PathLike) for path in paths):
        if example is not None:
            raise SettingError("example= runs the source, so it needs a model there and not a file.")
        taker = Subject(target, "copy_weights")
        file = WeightFile(paths, layout)
        cargo = Cargo(file.pairing(taker.state.pieces(), mapping), file.read, taker.state.read)
        warn(_cautions(cargo, file.framework != taker.framework, "Name them in the mapping."), stacklevel=2)
        taker.state.write(cargo.tensors)
        return cargo.pairing
    if layout is not None:
        raise SettingError("layout= is for a source that is a file. A model shows its own layout.")

    giver, taker = Subject(source, "copy_weights"), Subject(target, "copy_weights")
    across = giver.framework != taker.framework
    if example is None:
        pairing = pair_pieces(giver.state.pieces(), taker.state.pieces(), mapping)
        cargo = Cargo(pairing, giver.state.read, taker.state.read)
        cautions = _cautions(cargo, across, _CURE)
    else:
        with taker.kept():
            cargo, is_varied = copy_by_example(giver, taker, mapping, example)
        cautions = differences(cargo.pairing, has_run=is_varied) + cargo.cautions
        cautions += ambiguities(cargo.pairing, across_frameworks=across, has_run=is_varied)
        cautions += guesses(
            cargo.pairing, "The example does not tell. Give a longer and more varied one, or a mapping."
        )
    warn(cautions, stacklevel=2)
    if not across:
        counters = giver.state.counters()
        cargo.tensors |= giver.state.read(
            {n for n, s in taker.state.counters().items() if counters.get(n) == s}
        )
    taker.state.write(cargo.tensors)
    return cargo.pairing


def _cautions(cargo: Cargo, across: bool, cure: str) -> list[str]:
    pairing = cargo.pairing
    return (
        differences(pairing)
        + ambiguities(pairing, across_frameworks=across)
        + guesses(pairing, cure)
        + cargo.cautions
    )
