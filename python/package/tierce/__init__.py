"""tierce as a backend of PyTorch: `torch.distributed.init_process_group("tierce")`.

PyTorch finds the backend by itself. Importing this package also registers it.

This file and `_compat` run inside every `import torch`, on any version. So they must be quick and
never fail, and they leave the rest of the package to be loaded with the first process group.
"""

import contextlib
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._elastic import Elastic as Elastic
    from ._stats import stats as stats
    from ._subgroups import new_group as new_group
    from ._subgroups import site_group as site_group
    from ._subgroups import sites as sites
    from ._torchft import ProcessGroupTierce as ProcessGroupTierce

# Each public name, and the module that is loaded when it is first used.
_EXPORTS = {
    "Elastic": "._elastic",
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


def _autoload() -> None:
    """The entry point that `import torch` calls. Loading it has already registered the backend."""


def __getattr__(name: str) -> Any:
    if name in _EXPORTS:
        return getattr(importlib.import_module(_EXPORTS[name], __name__), name)
    if name != "__version__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib.metadata import version

    return version("tierce")


# This comes last, since importing PyTorch looks up `_autoload` here.
import torch  # noqa: F401

# A PyTorch that was built without `torch.distributed`, or a very old one, has no such registry.
with contextlib.suppress(Exception):
    _register()
