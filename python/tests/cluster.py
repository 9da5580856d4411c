"""The processes of an elastic job, which a test can add to, and what they have noted."""

import itertools
import json
import multiprocessing
import os
import signal
import sys
import time
import traceback

import pytest
from conftest import DEADLINE, reserve_port


class Cluster:
    """Forked processes on loopback nodes, each with a file of notes."""

    def __init__(self, folder):
        self.folder = folder
        self.processes = []
        self.reservation = reserve_port()
        self.port = self.reservation.getsockname()[1]

    def found(self, size, body):
        """`body` takes a function that makes notes, and the process's number."""
        place = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self.port)}
        for rank in range(size):
            self._start(body, place | {"RANK": str(rank)})

    def join(self, body):
        nodes = [f"127.0.0.{node + 1}:{self.port}" for node in range(len(self.processes))]
        self._start(body, {"TIERCE_JOIN": ",".join(nodes)})

    def _start(self, body, variables):
        number = len(self.processes)
        variables |= {"TIERCE_IFACE": f"127.0.0.{number + 1}", "TIERCE_TIMEOUT": "60"}
        (self.folder / str(number)).write_text("")
        process = multiprocessing.get_context("fork").Process(
            target=self._run, args=(body, number, variables)
        )
        process.start()
        self.processes.append(process)

    def _run(self, body, number, variables):
        def note(**words):
            with open(self.folder / str(number), "a") as file:
                file.write(json.dumps(words) + "\n")

        os.environ.update(variables)
        code = 0
        try:
            body(note, number)
        except SystemExit as leaving:
            note(left=leaving.code)
        except BaseException as error:  # noqa: BLE001 - the test reads it from the notes
            traceback.print_exc()
            note(error=str(error))
            code = 1
        sys.stderr.flush()
        os._exit(code)

    def notes(self, number, key):
        lines = (self.folder / str(number)).read_text().splitlines(keepends=True)
        notes = [json.loads(line) for line in lines if line.endswith("\n")]
        return [note for note in notes if key in note]

    def all_notes(self, key):
        return [note for number in range(len(self.processes)) for note in self.notes(number, key)]

    def replace_the_dead(self, body):
        """Starts a newcomer for each process that is killed, until some rank has finished."""
        replaced = 0
        start = time.monotonic()
        while not self.all_notes("weights") and not self.all_notes("error"):
            assert time.monotonic() - start < DEADLINE, "the job hangs"
            if replaced < [process.exitcode for process in self.processes].count(-signal.SIGKILL):
                self.join(body)
                replaced += 1
            time.sleep(0.005)
        return replaced

    def end(self):
        for process in self.processes:
            process.join(DEADLINE)
        return [process.exitcode for process in self.processes]

    def check(self, expected=None):
        """Each step was applied once, from the same bits everywhere, and ended in the same weights."""
        assert set(self.end()) <= {0, -signal.SIGKILL}
        for number in range(len(self.processes)):
            applied = [note["applied"] for note in self.notes(number, "applied")]
            assert all(later == earlier + 1 for earlier, later in itertools.pairwise(applied))
        tried = self.all_notes("tried")
        assert len({(note["tried"], note["bits"]) for note in tried}) == len(
            {note["tried"] for note in tried}
        )
        finals = [note["weights"] for note in self.all_notes("weights")]
        assert finals and all(final == finals[0] for final in finals)
        if expected is not None:
            assert finals[0] == pytest.approx(expected, abs=1e-9)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.reservation.close()
