"""Collective communication for distributed training.

`tierce.Context` works on any array, and `tierce.jax` on JAX's trees. PyTorch finds its backend here
by itself: `torch.distributed.init_process_group("tierce")`.

This file and `_compat` run inside every `import torch`, on any version. So they must be quick and
never fail, and they leave the rest of the package to be loaded with the first process group.
"""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._arrays.context import Context as Context
    from ._arrays.context import Envelope as Envelope
    from ._arrays.errors import Error as Error
    from ._arrays.errors import InvalidInput as InvalidInput
    from ._arrays.pending import Pending as Pending
    from ._elastic import Elastic as Elastic
    from ._stats import stats as stats
    from ._subgroups import new_group as new_group
    from ._subgroups import site_group as site_group
    from ._subgroups import sites as sites
    from ._torchft import ProcessGroupTierce as ProcessGroupTierce

# Each public name, and the module that is loaded when it is first used.
_EXPORTS = {
    "Context": "._arrays.context",
    "Elastic": "._elastic",
    "Envelope": "._arrays.context",
    "Error": "._arrays.errors",
    "InvalidInput": "._arrays.errors",
    "Pending": "._arrays.pending",
    "ProcessGroupTierce": "._torchft",
    "new_group": "._subgroups",
    "site_group": "._subgroups",
    "sites": "._subgroups",
    "stats": "._stats",
}


def _make_backend(place: Any) -> Any:
    from ._backend import Backend
    from ._group import open_group

    return Backend(open_group(place))


def _make_reconfigurable(place: Any) -> Any:
    from ._reconfigure import ReconfigurableGroup

    return ReconfigurableGroup(place)


def _register() -> None:
    from . import _compat

    _compat.register(_make_backend, _make_reconfigurable)


@functools.cache
def _autoload() -> None:
    """The entry point that `import torch` calls."""
    # A PyTorch that was built without `torch.distributed`, or a very old one, has no such registry.
    with contextlib.suppress(Exception):
        _register()


def _would_pytorch_miss_us() -> bool:
    """Whether PyTorch is installed, but importing it would not call `_autoload`."""
    if importlib.util.find_spec("torch") is None:
        return False
    from importlib.metadata import entry_points

    is_listed = bool(entry_points(group="torch.backends", name="tierce"))
    return not is_listed or os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1"


def __dir__() -> list[str]:
    return [*globals(), *(name for name, home in _EXPORTS.items() if home.startswith("._arrays"))]


def __getattr__(name: str) -> Any:
    if name in _EXPORTS:
        return getattr(importlib.import_module(_EXPORTS[name], __name__), name)
    if name == "jax":
        return importlib.import_module(".jax", __name__)
    if name != "__version__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib.metadata import version

    return version("tierce")


# This comes last, since importing PyTorch looks up `_autoload` here. Programs that do not use PyTorch
# are spared the seconds that it takes to import.
if "torch" in sys.modules or _would_pytorch_miss_us():
    _autoload()
