"""Starts jobs of `tierce.Context`. These tests run where PyTorch is not installed."""

import multiprocessing
import os
import signal
import socket
import sys
import traceback

import pytest
import tierce

for name in list(os.environ):
    if name.startswith(("TIERCE_", "MASTER_")) or name in ("RANK", "WORLD_SIZE"):
        del os.environ[name]

# Only a hang takes this long.
DEADLINE = 180


def _rank(body, variables):
    code = 1
    try:
        os.environ.update(variables)
        # A shell has its background jobs ignore Ctrl-C.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with tierce.Context.from_env() as ctx:
            body(ctx)
        code = 0
    except BaseException:  # noqa: BLE001 - the test reads it from the exit code and the output
        print(f"rank {variables['RANK']}: {traceback.format_exc()}", file=sys.stderr)
    finally:
        sys.stderr.flush()
        os._exit(code)


@pytest.fixture
def job():
    """Runs `body(ctx)` in forked ranks, each on the node given."""

    def run(body, nodes=(0, 0, 1)):
        # The kernel lends this port to nobody else, though a rank can listen on it.
        with socket.socket() as reservation:
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind(("127.0.0.1", 0))
            shared = {
                "WORLD_SIZE": str(len(nodes)),
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(reservation.getsockname()[1]),
            }
            ranks = []
            try:
                for rank, node in enumerate(nodes):
                    own = {"RANK": str(rank), "TIERCE_IFACE": f"127.0.0.{node + 1}"}
                    fork = multiprocessing.get_context("fork")
                    ranks.append(fork.Process(target=_rank, args=(body, shared | own)))
                    ranks[-1].start()
                for rank in ranks:
                    rank.join(DEADLINE)
                assert [rank.exitcode for rank in ranks] == [0] * len(nodes)
            finally:
                for rank in ranks:
                    rank.kill()

    return run
