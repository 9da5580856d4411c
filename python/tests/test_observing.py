"""`tierce.stats`, PyTorch's profiler and flight recorder, and the timeline."""

import json
import multiprocessing
import threading
import time

import pytest
import tierce
import torch
import torch.distributed as dist
from conftest import DEADLINE, VERSION
from torch.profiler import ProfilerActivity, profile, record_function

FORK = multiprocessing.get_context("fork")


def hold_back_until_blamed(rank):
    """Stays out of the others' call until it is far behind them, whatever the machine's load."""
    deadline = time.monotonic() + DEADLINE / 2
    while True:
        delays = tierce.stats().delays
        if delays.pop(rank) > 0.5 + 2 * max(delays):
            return
        assert time.monotonic() < deadline, delays
        time.sleep(0.05)


@pytest.mark.parametrize("members", [[0, 1, 2, 3], [1, 2, 3]], ids=["world", "subgroup"])
def test_one_rank_alone_learns_the_slowest_rank_and_link(job, members):
    def body(rank):
        group = dist.new_group(members)
        dist.all_reduce(torch.ones(1 << 20))
        if rank == 3:
            hold_back_until_blamed(rank)
        if rank in members:
            dist.barrier(group)
        ready.wait()
        if rank == 0:
            stats = tierce.stats()
            link = stats.slowest_link
            assert (stats.slowest_rank, stats.silent_ranks) == (3, [])
            assert link.sender // 2 != link.receiver // 2 and link.bytes > 1 << 20
            assert link.rate == min(each.rate for each in stats.links if each.bytes > 1 << 20)
            assert "slowest rank: rank 3, " in str(stats)
            assert f"slowest link: rank {link.sender} to rank {link.receiver}, " in str(stats)
        ready.wait()

    ready = FORK.Barrier(4)
    job(body)


def test_stats_name_the_ranks_that_have_left(job):
    def body(rank):
        if rank == 1:
            hold_back_until_blamed(rank)
        dist.barrier()
        if rank == 1:
            dist.destroy_process_group()
        ready.wait()
        if rank == 0:
            stats = tierce.stats()
            assert (stats.slowest_rank, stats.slowest_link, stats.silent_ranks) == (1, None, [1])
            assert "no answer from ranks [1]" in str(stats)

    ready = FORK.Barrier(2)
    job(body, nodes=[0, 0])


def test_a_world_of_one_has_no_slowest_rank(job):
    def body(rank):
        stats = tierce.stats()
        assert (stats.slowest_rank, stats.delays, stats.silent_ranks) == (None, [0], [])

    job(body, nodes=[0])


@pytest.mark.parametrize("name", ["all_reduce", "recv"])
def test_the_profiler_shows_a_started_call_from_its_start_to_its_end(job, name):
    def body(rank):
        tensor = torch.ones(3, 5)
        if rank == 1:
            may_enter.wait()
            dist.all_reduce(tensor) if name == "all_reduce" else dist.send(tensor, 0)
            dist.broadcast(torch.ones(7), 0)
            return
        with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
            if name == "all_reduce":
                work = dist.all_reduce(tensor, async_op=True)
            else:
                work = dist.irecv(tensor, 1)
            ended = threading.Event()
            work.get_future().add_done_callback(lambda _: ended.set())
            with record_function("during"):
                pass
            may_enter.set()
            ended.wait()
            with record_function("after"):
                work.wait()
            dist.broadcast(torch.ones(7), 0)
        events = {event.name: event for event in profiler.events()}
        call = events[f"tierce:{name}"]
        assert call.input_shapes == [[3, 5]]
        assert events["tierce:broadcast"].input_shapes == [[7]]
        assert call.time_range.start < events["during"].time_range.start
        assert events["during"].time_range.end < call.time_range.end
        assert call.time_range.end < events["after"].time_range.start

    may_enter = FORK.Event()
    job(body, nodes=[0, 1])


def test_all_groups_share_one_timeline_in_the_ranks_of_the_world(job, tmp_path, monkeypatch):
    def body(rank):
        group = dist.new_group([2, 3])
        if rank >= 2:
            dist.broadcast(torch.ones(7), 3, group)
            (dist.send if rank == 2 else dist.recv)(torch.ones(1), 5 - rank, group, tag=9)

    monkeypatch.setenv("TIERCE_TRACE", str(tmp_path))
    job(body)
    (file,) = tmp_path.iterdir()
    header, *events = json.loads(file.read_text())
    assert header["args"] == {"version": 1}
    calls = [event for event in events if event["name"] in ("broadcast", "send", "recv")]
    shown = {(call["pid"], call["args"]["detail"]) for call in calls if call["args"]["detail"]}
    assert shown == {
        (2, "called broadcast #1 on 7 × f32 with root 3"),
        (3, "called broadcast #1 on 7 × f32 with root 3"),
        (2, "4 bytes, tag 9, rank 3"),
        (3, "4 bytes, tag 9, rank 2"),
    }


# Older versions record no backend that is written in Python.
if VERSION >= (2, 16):

    def recorded_states():
        dump = torch._C._distributed_c10d._dump_fr_trace_json(backend="tierce")
        return [entry["state"] for entry in json.loads(dump)["entries"]]

    def test_the_flight_recorder_tells_finished_calls_from_open_ones(on_each_device):
        def body(rank):
            tensor = torch.ones(4)
            dist.all_reduce(tensor)
            dist.all_gather([torch.ones(4), torch.ones(4)], tensor)
            dist.all_reduce(tensor, async_op=True).wait()
            (dist.recv if rank else dist.send)(torch.ones(1, device="cpu"), 1 - rank)
            dist.barrier()
            tensor.sum().item()
            dist.barrier()
            assert recorded_states() == ["completed"] * 6

            if rank == 1:
                may_enter.wait()
            work = dist.all_reduce(torch.ones(1, device="cpu"), async_op=True)
            if rank == 0:
                assert recorded_states()[-1] == "scheduled"
                may_enter.set()
            ended = threading.Event()
            work.get_future_result().add_done_callback(lambda _: ended.set())
            ended.wait()
            assert recorded_states() == ["completed"] * 7

        may_enter = FORK.Event()
        on_each_device(body, nodes=[0, 1])

    def test_a_failed_call_is_not_recorded_as_finished(job):
        def body(rank):
            with profile(activities=[ProfilerActivity.CPU]) as profiler:
                work = dist.all_reduce(torch.ones(rank + 1), async_op=True)
                for handle in work, work.get_future_result():
                    with pytest.raises(dist.DistBackendError, match="does not match"):
                        handle.wait()
            assert "tierce:all_reduce" in {event.name for event in profiler.events()}
            assert recorded_states() == ["scheduled"]

        job(body, nodes=[0, 1])

    def test_a_blocking_call_makes_no_work_while_the_recorder_is_off(job, monkeypatch):
        def body(rank):
            options = dist.AllreduceOptions()
            options.asyncOp = False
            assert dist.group.WORLD.allreduce([torch.ones(1)], options) is None

        monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")
        job(body, nodes=[0])
