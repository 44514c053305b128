"""Save pytrees of arrays from one mesh, and restore them on any other.

Each process writes and reads its own pieces, and every file has a checksum. Orbax can read the
result alone. This module needs the extra `checkpoint`.
"""

try:
    import tensorstore  # noqa: F401
    from etils import epath  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"shard.checkpoint needs the extra `checkpoint`: {error}.\n"
        "Run pip install 'jax-collectives-shard[checkpoint]'."
    ) from error

from shard.checkpoint._background import BackgroundSave
from shard.checkpoint._restore import describe, restore
from shard.checkpoint._save import save
from shard.checkpoint._steps import latest_step, steps

__all__ = ["BackgroundSave", "describe", "latest_step", "restore", "save", "steps"]
