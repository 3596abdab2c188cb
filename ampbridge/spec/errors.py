"""The errors that ampbridge raises, and its warning. Each takes its message as the only argument."""


class AmpError(Exception):
    """The base class of every error that ampbridge raises on purpose."""


class SettingError(AmpError, ValueError):
    """A setting or an argument is invalid, or the model or optimizer cannot be used with the policy."""


class PluginError(AmpError):
    """A plugin, or the framework that it needs, is missing or broken."""


class CheckpointError(AmpError):
    """A checkpoint cannot be written or read, or does not fit the run that is loading it."""


class TrainingAborted(AmpError):
    """Training cannot continue.

    The loss scaler gave up, too many steps in a row were skipped under `on_stuck="raise"`, or a weight
    grew beyond float16's range at O2.
    """


class AmpWarning(UserWarning):
    """Training continues, but probably not as intended."""
