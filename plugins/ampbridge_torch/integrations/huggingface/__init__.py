"""transformers' Trainer on ampbridge's step. docs/huggingface.md has the rules.

The Trainer keeps its loop. This package only translates that loop's calls into those of a run.
"""

from ampbridge import PluginError
from ampbridge_torch.private.huggingface import TRAINER_METHODS

try:
    import accelerate  # noqa: F401
    import transformers

    _lacking = [name for name in TRAINER_METHODS if not hasattr(transformers.Trainer, name)]
except ImportError as error:
    raise PluginError(
        f"The Trainer needs transformers and accelerate, and one cannot be imported ({error}). "
        'Install them with: pip install "transformers>=5.27" "accelerate>=1.16"'
    ) from error

if _lacking:
    raise PluginError(
        f"The Trainer of transformers {transformers.__version__} lacks {_lacking[0]}, which ampbridge "
        'overrides. Install a release that has it: pip install "transformers==5.27.*"'
    )
