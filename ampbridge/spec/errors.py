"""Everything that ampbridge raises or warns on purpose."""


class AmpError(Exception):
    """Base of every error that ampbridge raises on purpose."""


class SettingError(AmpError, ValueError):
    """A setting or an argument is wrong."""


class PluginError(AmpError):
    """A plugin or its framework is missing or broken."""


class CheckpointError(AmpError):
    """A checkpoint cannot be written, or does not fit this run."""


class TrainingAborted(AmpError):
    """The run cannot go on: the scaler gave up, it is stuck, or a weight left the half range."""


class AmpWarning(UserWarning):
    """Training goes on, but probably not as intended."""
