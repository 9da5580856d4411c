"""What having the package installed does to `import torch`, and to programs that do not use it."""

import sys
from importlib.metadata import entry_points

import pytest
import torch
import torch.distributed as dist
from conftest import succeeds


def load_again():
    """Loads the package afresh, as `import torch` does."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "tierce"]:
        del sys.modules[name]
    entry_points(group="torch.backends")["tierce"].load()()


def start_alone(backend):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


@pytest.mark.parametrize("autoload", ["0", "1"])
def test_tierce_may_be_imported_first_and_loads_little_until_it_is_used(autoload):
    program = """
import sys, tierce
import importlib.metadata, torch.distributed as dist
print(*sorted(name for name in sys.modules if name.startswith("tierce")))
assert tierce.__version__ == importlib.metadata.version("tierce")
dist.init_process_group("tierce", store=dist.HashStore(), rank=0, world_size=1)
print(dist.get_backend())
"""
    printed = succeeds(sys.executable, "-c", program, TORCH_DEVICE_BACKEND_AUTOLOAD=autoload)
    assert printed.splitlines() == ["tierce tierce._compat tierce._options", "tierce"]


def test_an_unsupported_pytorch_is_named_only_when_the_backend_is_used(job):
    def body(rank):
        dist.destroy_process_group()
        torch.__version__ = "2.6.0a0+git1234"
        load_again()
        with pytest.raises(RuntimeError, match=r"needs PyTorch 2\.7 or later, but this is 2\.6\.0"):
            start_alone("tierce")

    job(body, nodes=[0])


def test_a_pytorch_without_distributed_can_be_imported(job):
    def body(rank):
        dist.destroy_process_group()
        del torch._C._distributed_c10d, sys.modules["torch._C._distributed_c10d"]
        load_again()
        assert "tierce" in sys.modules and "tierce._compat" not in sys.modules

    job(body, nodes=[0])


def test_a_group_of_another_backend_is_as_it_is_without_tierce(job):
    def body(rank):
        dist.destroy_process_group()
        # The modules of these tests register this one, which would have the same effect.
        dist.Backend._plugins.pop("FAKE", None)
        start_alone("cpu:gloo")
        assert dist.group.WORLD.name() == "gloo"

    job(body, nodes=[0])
