"""The classes that users hold."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from accelerate.utils import convert_to_fp32
from torch.nn.parallel import DistributedDataParallel

from ampbridge import AmpError, CheckpointError, MixedPrecision, Policy, SettingError
from ampbridge_torch.integrations.accelerate import plain_optimizer
from ampbridge_torch.integrations.huggingface import checkpoints, runs, settings
from ampbridge_torch.integrations.huggingface.training import Training
from ampbridge_torch.integrations.optimizers import refuse_rounding
from ampbridge_torch.private.huggingface import TrainerHooks, forget_prepared


def _has_ddp(model: torch.nn.Module) -> bool:
    return any(isinstance(module, DistributedDataParallel) for module in model.modules())


def _with_policy(initializer: Callable[..., None]) -> inspect.Signature:
    """The signature of a Trainer's `__init__`, with the keyword that the mixin adds."""
    signature, keyword = inspect.signature(initializer), inspect.Parameter.KEYWORD_ONLY
    added = inspect.Parameter("policy", keyword, default=None, annotation=Policy | None)
    parameters = {**signature.parameters, "policy": added}.values()
    return signature.replace(parameters=sorted(parameters, key=lambda parameter: parameter.kind))


class TrainerMixin(TrainerHooks):
    """Puts a subclass of transformers' Trainer on ampbridge's step. List it first among the bases.

    Args:
        *args: The arguments of that Trainer.
        policy: The precision, the loss scaling and the other settings. By default it is O1 in the type that
            the TrainingArguments' `fp16` or `bf16` asks for, or float32.
        **kwargs: The keyword arguments of that Trainer.

    Example:
        >>> import inspect, transformers
        >>> from ampbridge_torch.huggingface import TrainerMixin
        >>> class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
        ...     pass
        >>> names = list(inspect.signature(Seq2SeqTrainer).parameters)
        >>> names[:2], names[-1]
        (['model', 'args'], 'policy')
    """

    args: Any
    accelerator: Any
    model: Any
    model_wrapped: Any
    optimizer: Any

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        place = cls.__mro__.index(TrainerMixin)
        if transformers.Trainer in cls.__mro__[:place]:
            raise SettingError(
                f"TrainerMixin must come before the Trainer among the bases of {cls.__name__}."
            )
        if cls.__init__ is TrainerMixin.__init__ and issubclass(cls, transformers.Trainer):

            def initialize(self: Any, /, *args: Any, **kwargs: Any) -> None:
                super(cls, self).__init__(*args, **kwargs)

            stock = next(
                vars(base)["__init__"] for base in cls.__mro__[place + 1 :] if "__init__" in vars(base)
            )
            vars(initialize)["__signature__"] = _with_policy(stock)
            cls.__init__ = initialize  # type: ignore[method-assign]

    def __init__(self, /, *args: Any, policy: Policy | None = None, **kwargs: Any) -> None:
        if not isinstance(policy, Policy | None):
            raise SettingError(f"policy must be a Policy, such as Policy('float16'); got {policy!r}.")
        refuse_rounding(policy, "the Trainer")
        self._given_policy = policy
        self._amp: MixedPrecision | None = None
        self._training: Training | None = None
        self._until_trained = contextlib.ExitStack()
        self._is_casting = False
        super().__init__(*args, **kwargs)
        settings.refuse_model(self.model)
        settings.refuse_optimizer(self.optimizer)
        # A subclass may replace these two whole, and count on accelerate to have wrapped the model in autocast.
        for name, wrapper in (("training_step", self._train_on), ("prediction_step", self._predict_on)):
            method = getattr(self, name)
            setattr(self, name, functools.update_wrapper(functools.partial(wrapper, method), method))

    @property
    def _stock(self) -> Any:
        return super()

    @property
    def amp(self) -> MixedPrecision:
        """The run of the latest `train`. Before that, or once it has been exported, one that trains nothing."""
        amp = self._amp
        if amp is None or not amp.is_running or self.model not in amp.models[0].modules():
            if self._training is not None:
                raise AmpError("The run was exported, or the model replaced, while the Trainer was training.")
            amp = self._amp = runs.start_idle(self.model, self._policy())
        return amp

    def _policy(self) -> Policy:
        """Made afresh for each run, since `trainer.args` may be changed between them."""
        settings.refuse_arguments(self.args)
        return settings.reconcile(settings.with_precision(self._given_policy, self.args), self.args)

    def create_accelerator_and_postprocess(self) -> None:
        """Check the arguments, and make the Accelerator, with its own autocast and loss scaler off."""
        self.args = self.args if hasattr(self, "accelerator") else settings.own_copy(self.args)
        settings.refuse_arguments(self.args)
        settings.refuse_model(self.model)
        settings.with_precision(self._given_policy, self.args)
        self._stock.create_accelerator_and_postprocess()
        # Only on this object: accelerate's `mixed_precision` is shared by every Trainer of the process.
        self.accelerator.native_amp, self.accelerator.scaler = False, None
        self._policy()

    # Forward passes

    @contextlib.contextmanager
    def _casting(self, model: Any) -> Iterator[None]:
        """Autocast, with the model's outputs in float32, as accelerate would return them."""
        if self._is_casting:
            yield
            return
        with self.amp.autocast(), model.register_forward_hook(lambda _, __, output: convert_to_fp32(output)):
            self._is_casting = True
            try:
                yield
            finally:
                self._is_casting = False

    def compute_loss_context_manager(self) -> contextlib.ExitStack:
        """Return a context in which the model computes in the policy's precision."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._casting(self.model))
            stack.enter_context(self._stock.compute_loss_context_manager())
            return stack.pop_all()

    def _train_on(self, training_step: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        if self._training is None:
            raise AmpError("training_step works only inside train(). In a loop of your own, use amp.step.")
        with self._casting(model):
            loss = training_step(model, *args, **kwargs)
        self._training.end_micro_batch()
        return loss

    def _predict_on(self, prediction_step: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        forget_prepared(self.model)
        with self._casting(model):
            outputs = prediction_step(model, *args, **kwargs)
        return convert_to_fp32(outputs)

    # Training

    @functools.wraps(transformers.Trainer.train, assigned=())
    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train in a new run, which is `amp` from then on.

        Args:
            *args: The Trainer's own: `resume_from_checkpoint`, `trial` and `ignore_keys_for_eval`.
            **kwargs: The same by name.

        Returns:
            The Trainer's `TrainOutput`.
        """
        self._policy()
        runs.release(self.model)
        self._amp = None
        if not _has_ddp(self.model_wrapped):  # An evaluation may have compiled it, which would keep DDP off.
            self.model_wrapped = self.model
        self.optimizer = plain_optimizer(self.optimizer)
        try:
            with self._until_trained:
                return self._stock.train(*args, **kwargs)
        finally:
            self._training = None

    def _begin_run(self, checkpoint: str | None) -> None:
        settings.refuse_model(self.model)
        settings.refuse_optimizer(self.optimizer)
        if self.args.world_size > 1 and not _has_ddp(self.model_wrapped):
            raise SettingError(
                "accelerate has not wrapped the model in DDP, so the processes would train apart."
            )
        runs.release(self.model)
        unrounded = {parameter: parameter.data for parameter in self.model.parameters() if checkpoint}
        training = Training(self, self._policy())
        try:
            if checkpoint is not None:
                checkpoints.load(training.amp, checkpoint)
        except CheckpointError:
            training.amp.export()
            for parameter, data in unrounded.items():  # A run without masters has rounded them.
                parameter.data = data
            raise
        self._amp, self._training = training.amp, training
        self._until_trained.enter_context(training.installed())

    def _end_window(self) -> torch.Tensor:
        assert self._training is not None
        return self._training.future_norm()

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Log as the Trainer does. An entry about training gains `loss_scale` and `skipped_steps`.

        Args:
            logs: The values by name.
            *args: The Trainer's own `start_time`.
            **kwargs: The same by name.
        """
        if self._training is not None and ("loss" in logs or "train_loss" in logs):
            logs.update(self._training.logs())
        self._stock.log(logs, *args, **kwargs)

    # Saving

    @functools.wraps(transformers.Trainer.save_model, assigned=())
    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """Write the model, or its adapter, with the float32 master weights.

        Args:
            *args: The Trainer's own `output_dir`.
            **kwargs: The same by name.
        """
        with contextlib.ExitStack() as stack:
            if self._amp is not None and self._amp.is_running and self.args.should_save:
                stack.enter_context(checkpoints.in_float32(self.amp, self._plain_model()))
            self._stock.save_model(*args, **kwargs)

    def _plain_model(self) -> Any:
        return self.accelerator.unwrap_model(self.model, keep_torch_compile=False)

    def _save_run(self, folder: str) -> None:
        checkpoints.save(self.amp, self._plain_model(), folder)

    def _inspect_checkpoint(self, folder: str) -> None:
        checkpoints.inspect(folder, self.args.world_size)


class Trainer(TrainerMixin, transformers.Trainer):
    """transformers' Trainer on ampbridge's step.

    Args:
        *args: The arguments of `transformers.Trainer`.
        policy: As in `TrainerMixin`.
        **kwargs: Its keyword arguments.

    Example:
        >>> import torch, transformers
        >>> from ampbridge import Policy
        >>> from ampbridge_torch.huggingface import Trainer
        >>> config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1)
        >>> data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
        >>> quiet = {"save_strategy": "no", "disable_tqdm": True}
        >>> args = transformers.TrainingArguments("out", max_steps=2, use_cpu=True, **quiet)
        >>> policy = Policy("float16", level="O2", loss_scale=128)
        >>> trainer = Trainer(transformers.GPT2LMHeadModel(config), args, train_dataset=data, policy=policy)
        >>> trainer.remove_callback(transformers.PrinterCallback)
        >>> metrics = trainer.train().metrics
        >>> metrics["loss_scale"], metrics["skipped_steps"], trainer.amp.policy.clip_norm
        (128.0, 0, 1.0)
    """
