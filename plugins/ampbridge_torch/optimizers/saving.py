"""What a checkpoint holds of a torch optimizer and its scheduler."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ampbridge import AmpWarning, CheckpointError
from ampbridge.backend import Array, refusals
from ampbridge_torch.optimizers.schedulers import cover_new_groups
from ampbridge_torch.optimizers.serialization import decode, encode, placed
from ampbridge_torch.state.shards import sharded_like


@dataclass(frozen=True)
class OptimizerState:
    optimizer: Any
    scheduler: Any
    targets: Mapping[str, torch.Tensor]
    """The tensor that the optimizer updates for each of its trainable weights, by name."""
    members: Sequence[Sequence[str]]
    """The names of the weights in each parameter group."""

    def save(self) -> tuple[dict[str, Array], Any]:
        self._warn_of_own_format()
        arrays: dict[str, Array] = {}
        state, groups = self.optimizer.state, self.optimizer.param_groups
        tree = {
            "state": {name: state[target] for name, target in self.targets.items() if target in state},
            "groups": [{k: v for k, v in g.items() if k not in ("params", "param_names")} for g in groups],
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
        }
        if shared := {key: value for key, value in state.items() if isinstance(key, str)}:
            tree["shared"] = shared
        rest = {"tree": encode(tree, "", arrays), "scheduler": type(self.scheduler).__name__}
        return arrays, {**rest, "members": self.members}

    def _warn_of_own_format(self) -> None:
        kind = type(self.optimizer)
        if kind.state_dict is not torch.optim.Optimizer.state_dict:
            extra = sorted(map(str, self.optimizer.state_dict().keys() - {"state", "param_groups"}))
            if extra:
                warnings.warn(
                    f"The checkpoint does not hold {extra} of {kind.__name__}.state_dict(). Save that beside it.",
                    AmpWarning,
                    stacklevel=2,
                )

    def loader(
        self, arrays: Mapping[str, Array], rest: Any, device: torch.device, frozen: Collection[str]
    ) -> Callable[[], None]:
        """The state of a `frozen` weight is dropped if the optimizer does not hold that weight."""
        optimizer, targets = self.optimizer, self.targets
        try:
            saved, ours = str(rest["scheduler"]), type(self.scheduler).__name__
            if saved != ours:
                raise refusals.other_scheduler(*(name.replace("NoneType", "none") for name in (saved, ours)))
            tree = decode(rest["tree"], arrays)
            if strangers := [name for name in tree["state"] if name not in targets and name not in frozen]:
                raise CheckpointError(f"its optimizer trains {strangers[0]!r}, and this run's does not")
            self._check_groups(len(tree["groups"]), rest.get("members", ()))
            shared = dict(tree.get("shared", {}))
            state = {
                targets[name]: dict(entries) for name, entries in tree["state"].items() if name in targets
            }
            groups = list(zip(optimizer.param_groups, map(dict, tree["groups"]), strict=False))
            schedule = None if self.scheduler is None else dict(tree["scheduler"])
        except CheckpointError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise refusals.unfit_optimizer_state(error) from error

        def load() -> None:
            # The optimizer's own load_state_dict would round the state to its parameters' type.
            optimizer.state.clear()
            optimizer.state.update(placed(shared, device))
            for group, settings in groups:
                group.update(placed(settings, device))
            # Most optimizers count their steps on the host, but these kinds do so beside the weights.
            on_device = [g for g in optimizer.param_groups if g.get("fused") or g.get("capturable")]
            counting = {target for group in on_device for target in group["params"]}
            for target, entries in state.items():
                own = placed(entries, target.device, scalars_too=target in counting)
                optimizer.state[target] = {key: sharded_like(target, value) for key, value in own.items()}
            if schedule is not None:
                self.scheduler.load_state_dict(placed(schedule, device))
                cover_new_groups(self.scheduler)

        return load

    def _check_groups(self, count: int, members: Sequence[Sequence[str]]) -> None:
        """Groups are paired by position. Those that were added after the checkpoint keep their settings."""
        if count > len(self.members):
            raise CheckpointError(
                f"its optimizer has {count} parameter groups, and this run's has {len(self.members)}. "
                "Add the others first"
            )
        theirs = {name: index for index, names in enumerate(members) for name in names}
        for index, names in enumerate(self.members):
            for name in names:
                if theirs.get(name, index) != index:
                    raise CheckpointError(
                        f"its optimizer has {name!r} in parameter group {theirs[name]}, and this run's in {index}"
                    )
