"""tierce as a backend of PyTorch: `torch.distributed.init_process_group("tierce")`.

PyTorch finds the backend by itself. Importing this package also registers it.
"""

from importlib.metadata import version

import torch

if tuple(int(part) for part in torch.__version__.split(".")[:2]) < (2, 14):
    raise ImportError(f"tierce needs PyTorch 2.14 or later, but this is {torch.__version__}")

from ._backend import Backend as _Backend

__version__ = version("tierce")


def _register() -> None:
    torch.distributed.Backend.register_backend(
        "tierce", _Backend, extended_api=True, devices=["cpu", "cuda"]
    )


_register()
