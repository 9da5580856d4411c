"""Finds which of the CUDA driver's calls wait for a running kernel, and which then wait for those.

The mock imitates these answers. It fails if one differs that tierce depends on.
"""

import ctypes
import sys
import threading
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint32, c_void_p

PATIENCE = 0.3
NON_BLOCKING, RELAXED = 1, 2
# As ours and NCCL's do, this one spins on a word in the host's memory.
PTX = b"""
.version 8.0
.target sm_70
.address_size 64
.visible .entry wait_for_word(.param .u64 word) {
    .reg .u64 address;
    .reg .u32 value;
    .reg .pred is_zero;
    ld.param.u64 address, [word];
again:
    ld.acquire.sys.u32 value, [address];
    setp.eq.u32 is_zero, value, 0;
    @is_zero bra again;
    ret;
}
"""

Calls = dict[str, Callable[[], object]]
driver = ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: object) -> None:
    if code := getattr(driver, name)(*arguments):
        raise RuntimeError(f"{name} failed with code {code}")


def make(name: str, *arguments: object) -> c_void_p:
    """For a call that fills a handle."""
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


class Probe:
    def __init__(self) -> None:
        call("cuInit", 0)
        self.context = make("cuDevicePrimaryCtxRetain", 0)
        call("cuCtxSetCurrent", self.context)
        self.busy = make("cuStreamCreateWithPriority", NON_BLOCKING, 0)
        self.word = make("cuMemHostAlloc", c_size_t(4), 0)
        self.kernel = make("cuModuleGetFunction", make("cuModuleLoadData", PTX), b"wait_for_word")

    def start(self, work: Callable[[], object], turn: threading.Event) -> threading.Thread:
        """The thread has its context before the kernel is launched, and then waits for its turn."""
        is_ready = threading.Event()

        def run() -> None:
            call("cuCtxSetCurrent", self.context)
            is_ready.set()
            turn.wait()
            work()

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        is_ready.wait()
        return thread

    def last_waits(self, *works: Callable[[], object]) -> bool:
        """Starts each on a thread beside a waiting kernel. Returns true if the last one is held up."""
        turns = [threading.Event() for _ in works]
        threads = list(map(self.start, works, turns))
        word = c_uint32.from_address(self.word.value or 0)
        word.value = 0
        arguments = (c_void_p * 1)(ctypes.addressof(self.word))
        call("cuLaunchKernel", self.kernel, 1, 1, 1, 1, 1, 1, 0, self.busy, arguments, None)
        for thread, turn in zip(threads, turns, strict=True):
            turn.set()
            thread.join(PATIENCE)
        waits = threads[-1].is_alive()
        word.value = 1
        for thread in threads:
            thread.join()
        call("cuStreamSynchronize", self.busy)
        return waits

    def beside_waiting_streams(self, streams: int, operations: int) -> bool:
        """Whether another stream runs while so many wait, each with so many operations behind it."""
        waiting = [make("cuStreamCreateWithPriority", NON_BLOCKING, -1) for _ in range(streams)]
        other = make("cuStreamCreateWithPriority", NON_BLOCKING, -1)
        memory = make("cuMemAlloc_v2", c_size_t(4))
        word = c_uint32.from_address(self.word.value or 0)
        word.value = 0
        arguments = (c_void_p * 1)(ctypes.addressof(self.word))

        def work() -> None:
            for stream in waiting:
                for _ in range(1 + operations):
                    call(
                        "cuLaunchKernel", self.kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments, None
                    )
            call("cuMemsetD8Async", memory, 0, c_size_t(4), other)
            call("cuStreamSynchronize", other)

        thread = self.start(work, turn := threading.Event())
        turn.set()
        thread.join(10 * PATIENCE)
        has_run = not thread.is_alive()
        word.value = 1
        thread.join()
        call("cuCtxSynchronize")
        return has_run


def freeing(allocate: str, free: str, *flags: int) -> Callable[[], None]:
    memory = make(allocate, c_size_t(32 << 20), *flags)
    return lambda: call(free, memory)


def report(
    situation: str, calls: Calls, waits: Callable[[Callable[[], object]], bool]
) -> list[str]:
    held = [name for name, work in calls.items() if waits(work)]
    free = [name for name in calls if name not in held]
    print(f"probe: {situation}, these wait: {', '.join(held) or 'none'}")
    print(f"probe: {situation}, these go on: {', '.join(free) or 'none'}")
    return held


def main() -> None:
    probe = Probe()
    idle = make("cuStreamCreateWithPriority", NON_BLOCKING, 0)
    event = make("cuEventCreate", 0)
    call("cuEventRecord", event, idle)
    memory = make("cuMemAlloc_v2", c_size_t(4))

    allocations: Calls = {
        "cuMemAlloc": lambda: make("cuMemAlloc_v2", c_size_t(32 << 20)),
        "cuMemHostAlloc": lambda: make("cuMemHostAlloc", c_size_t(32 << 20), 0),
        "cuModuleLoadData": lambda: make("cuModuleLoadData", PTX),
        "cuMemFree": freeing("cuMemAlloc_v2", "cuMemFree_v2"),
        "cuMemFreeHost": freeing("cuMemHostAlloc", "cuMemFreeHost", 0),
    }
    held = report("beside a waiting kernel", allocations, probe.last_waits)
    problems = [] if "cuMemFree" in held else ["cuMemFree does not wait for the device"]

    local: Calls = {
        "cuCtxPushCurrent": lambda: call("cuCtxPushCurrent_v2", probe.context),
        "cuThreadExchangeStreamCaptureMode": lambda: call(
            "cuThreadExchangeStreamCaptureMode", byref(c_int(RELAXED))
        ),
    }
    others: Calls = {
        "cuEventQuery": lambda: call("cuEventQuery", event),
        "cuStreamQuery": lambda: call("cuStreamQuery", idle),
        "cuStreamIsCapturing": lambda: call("cuStreamIsCapturing", idle, byref(c_int())),
        "cuEventRecord": lambda: call("cuEventRecord", event, idle),
        "cuMemsetD8Async": lambda: call("cuMemsetD8Async", memory, 0, c_size_t(4), idle),
    }
    report(
        "behind a waiting cuMemFree",
        local | others,
        lambda work: probe.last_waits(freeing("cuMemAlloc_v2", "cuMemFree_v2"), work),
    )
    report(
        "behind a waiting cuModuleLoadData",
        local | others,
        lambda work: probe.last_waits(allocations["cuModuleLoadData"], work),
    )
    for streams, operations in (6, 1), (1, 512):
        situation = f"beside {streams} streams that wait with {operations} operations behind"
        has_run = probe.beside_waiting_streams(streams, operations)
        print(f"probe: {situation}, another {'runs' if has_run else 'is held up'}")
        problems += [] if has_run else [f"{situation}, another is held up"]
    if problems:
        sys.exit("; ".join(problems))


if __name__ == "__main__":
    main()
