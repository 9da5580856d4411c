"""The extension's device calls, on the stand-ins for the driver and NCCL. PyTorch's own CUDA side
cannot run on those, so `rank_on_stand_in` plays its part."""

import ctypes
import importlib.util
import os
import subprocess
import sys
import time
import weakref
from pathlib import Path

ROOT = Path(__file__).parents[2]
COUNT = 100_000


class Owner:
    pass


class Store:
    def __init__(self, folder):
        self.file = Path(folder, "store")

    def set(self, key, value):
        self.file.symlink_to(value.decode())

    def get(self, key, timeout):
        while not self.file.is_symlink():
            time.sleep(0.01)
        return os.readlink(self.file).encode()


def rank_on_stand_in(folder, rank):
    # Importing the package would load PyTorch, and the real NCCL with it.
    sys.path += importlib.util.find_spec("tierce").submodule_search_locations
    from _native import Context, Request

    context = Context(Store(folder), rank, 2, None, "")
    cuda = ctypes.CDLL(f"{folder}/libcuda.so.1")
    gpu, producer, consumer, address = (ctypes.c_void_p() for _ in range(4))
    values = (ctypes.c_float * COUNT)(*(rank + i for i in range(COUNT)))
    size = ctypes.c_size_t(ctypes.sizeof(values))
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(gpu), rank)
    cuda.cuCtxPushCurrent_v2(gpu)
    cuda.cuMemAlloc_v2(ctypes.byref(address), size)
    for stream in producer, consumer:
        cuda.cuStreamCreateWithPriority(ctypes.byref(stream), 1, 0)

    # The stand-in's streams are lazy: a missing wait leaves a copy undone.
    cuda.cuMemcpyHtoDAsync_v2(address, values, size, producer)
    owner = Owner()
    memory, alive = (address.value, COUNT, owner), weakref.ref(owner)
    request, none = Request.AllReduce("SUM"), (0, 0, None)
    call = context.start(request, "float32", none, memory, (rank, producer.value))
    del owner, memory
    context.order_before((rank, consumer.value))
    cuda.cuMemcpyDtoHAsync_v2(values, address, size, consumer)
    cuda.cuStreamSynchronize(consumer)
    assert list(values) == [1 + 2 * i for i in range(COUNT)]
    assert call.ends_within(None) and call.check() is None and alive() is None


def test_a_device_call_comes_between_the_callers_streams(tmp_path):
    sources, library = ROOT / "tests/job/gpu/stand_in", tmp_path / "libcuda.so"
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-z", "nodelete", f"-I{ROOT}/kernels"]
    subprocess.run(
        ["c++", *flags, f"-I{sources}", "-o", library, *sources.glob("*.cpp")], check=True
    )
    for name in "libcuda.so.1", "libnccl.so.2":
        (tmp_path / name).symlink_to(library)
    variables = {"LD_LIBRARY_PATH": tmp_path, "STAND_IN_FOLDER": tmp_path, "TIERCE_TIMEOUT": "120"}
    ranks = [
        subprocess.Popen([sys.executable, __file__, tmp_path, rank], env=os.environ | variables)
        for rank in "01"
    ]
    assert [rank.wait() for rank in ranks] == [0, 0]


if __name__ == "__main__":
    rank_on_stand_in(sys.argv[1], int(sys.argv[2]))
