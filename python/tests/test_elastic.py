"""`tierce.Elastic`, through kills at every point, joins and departures."""

import contextlib
import functools
import hashlib
import inspect
import itertools
import multiprocessing
import os
import signal
import time

import pytest
import tierce
import torch
import torch.distributed as dist
from cluster import Cluster
from conftest import DEADLINE
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

STEPS = 8
BATCH = 12
# `.ci/full` kills a rank at each of the job's own calls, and other runs at a share of them.
STRIDE = 1 if os.environ.get("TEST_EVERY_POINT") else 9


def make_model(seed, width=8, normalises=False):
    torch.manual_seed(seed)
    middle = nn.BatchNorm1d(width) if normalises else nn.Identity()
    model = nn.Sequential(nn.Linear(4, width), middle, nn.Tanh(), nn.Linear(width, 1)).double()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05, foreach=False)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3)


def loss(model, step, rank=0, size=1):
    """With this weight, the mean over ranks is the mean over one fixed batch."""
    rows = torch.arange(BATCH * 4, dtype=torch.float64).add(step).sin().view(BATCH, 4)[rank::size]
    return (model(rows) - rows.sum(1, keepdim=True)).square().sum() * size / BATCH


def weights(model):
    return torch.cat([each.detach().flatten().cpu() for each in model.parameters()]).tolist()


@functools.cache
def reference():
    # A process that has run autograd cannot fork ranks that do.
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(train_undisturbed)


def train_undisturbed():
    model, optimizer, schedule = make_model(0)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss(model, step).backward()
        optimizer.step()
        schedule.step()
    return weights(model)


def bits(model, optimizer):
    tensors = [*model.state_dict().values()]
    tensors += [
        value for state in optimizer.state_dict()["state"].values() for value in state.values()
    ]
    return hashlib.sha256(repr([each.tolist() for each in tensors]).encode()).hexdigest()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def train(note, *, seed, min_ranks, at=lambda job, point: None, steps=STEPS, **kind):
    """`at` is called at each point of a step."""
    model, optimizer, schedule = make_model(seed, **kind)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule}
    job = tierce.Elastic(state, min_ranks=min_ranks)
    ddp = job.data_parallel(model, bucket_cap_mb=1e-4)
    model[0].weight.register_hook(lambda _: at(job, "backward"))
    while job.step < steps:
        with job.attempt() as attempt:
            assert (dist.get_rank(), dist.get_world_size()) == (job.rank, job.size)
            note(tried=job.step, size=job.size, bits=bits(model, optimizer))
            at(job, "start")
            optimizer.zero_grad()
            loss(ddp, job.step, job.rank, job.size).backward()
            at(job, "gradients")
            if attempt.commit():
                at(job, "commit")
                optimizer.step()
                schedule.step()
                note(applied=job.step - 1)
                at(job, "end")
    note(weights=weights(model))


@pytest.fixture
def make_cluster(tmp_path_factory):
    clusters = []

    def make():
        clusters.append(Cluster(tmp_path_factory.mktemp("elastic")))
        return clusters[-1]

    yield make
    for cluster in clusters:
        cluster.close()


@pytest.fixture
def cluster(make_cluster):
    return make_cluster()


@pytest.mark.parametrize("point", ["start", "backward", "gradients", "commit", "end"])
def test_each_first_rank_is_replaced_in_turn_and_the_weights_are_those_of_one_process(
    cluster, point
):
    def body(note, number):
        def at(job, now):
            if number < 3 and (job.step, now) == (2 * number + 1, point):
                die()

        train(note, seed=number, min_ranks=3, at=at)

    cluster.found(3, body)
    assert cluster.replace_the_dead(body) == 3
    cluster.check(reference())


def test_cuda_tensors_go_through_a_loss_and_a_join(cluster, gpu):
    def body(note, number):
        def at(job, now):
            if (number, job.step, now) == (0, 2, "backward"):
                die()
            # This would wait for ever on a stream that followed a failed call.
            torch.cuda.synchronize()

        torch.cuda.set_device(number % torch.cuda.device_count())
        torch.set_default_device("cuda")
        train(note, seed=number, min_ranks=2, at=at, steps=4)

    cluster.found(2, body)
    assert cluster.replace_the_dead(body) == 1
    cluster.check()


def test_two_ranks_may_die_at_once(cluster):
    def body(note, number):
        def at(job, now):
            if number in (0, 2) and (job.step, now) == (3, "gradients"):
                die()

        train(note, seed=number, min_ranks=4, at=at)

    cluster.found(4, body)
    assert cluster.replace_the_dead(body) == 2
    cluster.check(reference())


def die_at_call(count):
    """Has this process die just before or after one of the calls that the job makes by itself."""
    from tierce._elastic.members import Members

    ticks = itertools.count()

    def mortal(method):
        def call(*arguments, **named):
            if next(ticks) == count:
                die()
            result = method(*arguments, **named)
            if next(ticks) == count:
                die()
            return result

        return call

    for name in "sum", "gather", "start", "grow", "shrink", "make_default_group":
        setattr(Members, name, mortal(getattr(Members, name)))


@pytest.mark.parametrize("victim", [0, 1, 3], ids=["source", "bystander", "newcomer"])
def test_a_rank_may_die_at_every_point_of_a_commit_a_recovery_a_join_and_a_transfer(
    make_cluster, victim
):
    # Rank 2 is lost at step 1 and replaced. The victim starts to count its calls just before that.
    for count in range(0, 64, STRIDE):

        def body(note, number, count=count):
            is_counting = []

            def at(job, now):
                if number == victim < 3 and (job.step, now) == (0, "gradients") and not is_counting:
                    is_counting.append(die_at_call(count))
                if (number, job.step, now) == (2, 1, "backward"):
                    die()

            if number == victim == 3:
                die_at_call(count)
            train(note, seed=number, min_ranks=3, at=at)

        cluster = make_cluster()
        cluster.found(3, body)
        cluster.replace_the_dead(body)
        # A replacement for a rank that died in the last step comes too late.
        for process in cluster.processes[4:]:
            if not cluster.notes(cluster.processes.index(process), "tried"):
                process.kill()
        cluster.check(reference())


def test_a_step_is_applied_if_a_rank_dies_inside_its_commit(cluster):
    def body(note, number):
        def at(job, now):
            # The others are then inside the commit, which fails for all of them.
            if (number, job.step, now) == (0, 2, "gradients"):
                while not all(cluster.notes(other, "prepared") for other in (1, 2)):
                    time.sleep(0.005)
                time.sleep(0.2)
                die()
            if (job.step, now) == (2, "gradients"):
                note(prepared=True)

        train(note, seed=number, min_ranks=1, at=at)

    cluster.found(3, body)
    cluster.check(reference())
    assert [note["tried"] for note in cluster.notes(1, "tried")] == list(range(STEPS))


def test_buffers_are_alike_and_a_failed_attempt_leaves_no_trace_in_them(cluster):
    def body(note, number):
        def at(job, now):
            if (number, job.step, now) == (0, 3, "backward"):
                die()

        train(note, seed=number, min_ranks=3, at=at, normalises=True)

    cluster.found(3, body)
    cluster.replace_the_dead(body)
    cluster.check()


def test_on_sigterm_a_rank_leaves_at_its_next_commit_and_nobody_loses_a_step(cluster):
    def body(note, number):
        def at(job, now):
            if (number, job.step, now) == (0, 2, "backward"):
                os.kill(os.getpid(), signal.SIGTERM)
            if now == "end":
                dist.barrier()

        train(note, seed=number, min_ranks=1, at=at)

    cluster.found(3, body)
    cluster.check(reference())
    assert cluster.notes(0, "left") == [{"left": 0}] and len(cluster.notes(0, "applied")) == 3
    tried = [(note["tried"], note["size"]) for note in cluster.notes(1, "tried")]
    assert tried == [(step, 3 if step < 3 else 2) for step in range(STEPS)]


def test_a_model_that_does_not_match_is_refused_and_the_job_waits_for_one_that_does(cluster):
    def body(note, number):
        train(note, seed=number, min_ranks=3 if number < 2 else 1, width=9 if number == 2 else 8)

    cluster.found(2, body)
    cluster.join(body)
    cluster.processes[2].join(DEADLINE)
    [refusal] = cluster.notes(2, "error")
    assert "model.0.weight is [9, 4] of torch.float64 here, and [8, 4]" in refusal["error"]
    assert not cluster.all_notes("tried")
    cluster.join(body)
    assert cluster.end() == [0, 0, 1, 0]
    assert cluster.notes(3, "weights")[0]["weights"] == pytest.approx(reference(), abs=1e-9)


def test_a_rank_that_waits_in_another_group_is_not_left_behind(cluster):
    def body(note, number):
        counts = {"sums": []}
        job = tierce.Elastic(
            {"counts": counts, "scale": torch.ones(2, dtype=torch.bfloat16)}, step=5
        )
        while job.step < 7:
            with job.attempt() as attempt:
                if number == 2:
                    die()
                # Rank 1 fails here, and never comes to the group that rank 0 is making.
                if job.size == 3 and job.rank == 1:
                    dist.recv(torch.ones(1), 2)
                total = torch.tensor([job.rank + 1])
                dist.all_reduce(total, group=dist.new_group([0, 1]))
                if attempt.commit():
                    counts["sums"].append(total.item())
        note(counts=counts)

    cluster.found(3, body)
    assert cluster.end() == [0, 0, -signal.SIGKILL]
    assert cluster.all_notes("counts") == [{"counts": {"sums": [3, 3]}}] * 2


def test_what_containers_hold_is_updated_in_place(cluster):
    def body(note, number):
        model, optimizer, _ = make_model(number, width=9 if number == 2 else 8)
        scale = nn.Parameter(torch.tensor(number + 1.0))
        means = [torch.ones(2), torch.zeros(2)] if number == 0 else [torch.full((2,), 7.0)] * 2
        first_mean = means[0]
        nest = {"pairs": [(model, optimizer)], "scale": scale, "means": means, number: "own"}
        with contextlib.closing(tierce.Elastic({"nest": nest})):
            assert nest["pairs"][0][0] is model and nest["scale"] is scale and scale == 1
            assert nest["means"] is means and means[0] is first_mean
            assert torch.stack(means).tolist() == [[1, 1], [0, 0]]
            assert list(nest)[3:] == [0] and weights(model) == weights(make_model(0)[0])
            dist.barrier()

    cluster.found(3, body)
    assert cluster.end() == [0, 0, 1]
    assert "nest['pairs'][0][0].0.weight is [9, 4]" in cluster.notes(2, "error")[0]["error"]


def test_a_step_is_not_applied_unless_every_rank_commits(cluster):
    def body(note, number):
        job = tierce.Elastic({"model": nn.BatchNorm1d(2)})
        for skippers in [1], [], [0, 1]:
            with job.attempt() as attempt:
                note(outcome=None if number in skippers else attempt.commit())
        assert job.step == 1

    cluster.found(2, body)
    assert cluster.end() == [0, 0]
    outcomes = [note["outcome"] for note in cluster.all_notes("outcome")]
    assert outcomes == [False, True, None, None, True, None]


def test_the_first_step_has_several_buckets_unless_versions_of_pytorch_differ(make_cluster):
    def body(note, number, is_mixed):
        if is_mixed:
            from tierce._elastic.job import _Entry

            _Entry.__new__.__defaults__ = (number,)
        model, _, _ = make_model(0)
        job = tierce.Elastic({"model": model})
        ddp = job.data_parallel(model, bucket_cap_mb=1e-5)

        def count(_, bucket):
            note(bucket=bucket.index())
            return allreduce_hook(None, bucket)

        ddp.register_comm_hook(None, count)
        with job.attempt() as attempt:
            loss(ddp, 0, job.rank, job.size).backward()
            assert attempt.commit()

    can_list = (
        "bucket_cap_mb_list" in inspect.signature(nn.parallel.DistributedDataParallel).parameters
    )
    for is_mixed in False, True:
        cluster = make_cluster()
        cluster.found(2, functools.partial(body, is_mixed=is_mixed))
        assert cluster.end() == [0, 0]
        assert (len(cluster.notes(0, "bucket")) > 1) == (can_list and not is_mixed)


def test_a_failed_attempt_leaves_no_gradients(cluster):
    def body(note, number):
        model, optimizer, schedule = make_model(number)
        job = tierce.Elastic({"model": model})
        ddp = job.data_parallel(model)
        while job.step < STEPS:
            with job.attempt() as attempt:
                if (number, job.step) == (1, 2):
                    die()
                loss(ddp, job.step, job.rank, job.size).backward()
                if attempt.commit():
                    optimizer.step()
                    optimizer.zero_grad()
                    schedule.step()
        note(weights=weights(model))

    cluster.found(2, body)
    cluster.check(reference())


def test_the_last_rank_hands_its_state_to_a_waiting_newcomer_before_it_leaves(cluster):
    def body(note, number):
        def at(job, now):
            if (number, job.step, now) == (0, 2, "start"):
                note(is_ready=True)
                while not job._members.count_newcomers():
                    time.sleep(0.005)
                os.kill(os.getpid(), signal.SIGTERM)

        train(note, seed=number, min_ranks=1, at=at)

    cluster.found(1, body)
    while not cluster.notes(0, "is_ready") and cluster.processes[0].is_alive():
        time.sleep(0.005)
    cluster.join(body)
    cluster.check(reference())
    assert cluster.notes(0, "left") == [{"left": 0}]


def test_the_programs_own_error_is_not_taken_for_a_loss_that_comes_with_it(cluster):
    def body(note, number):
        job = tierce.Elastic({})
        with job.attempt() as attempt:
            assert attempt.commit()
            if number == 1:
                while not tierce._native.has_lost_member(job._members._context):
                    time.sleep(0.005)
                raise RuntimeError("out of memory")
        job.close()

    cluster.found(2, body)
    cluster.end()
    assert cluster.all_notes("error") == [{"error": "out of memory"}]


def test_the_programs_own_errors_and_misuse_are_raised(cluster):
    def body(note, number):
        with pytest.raises(TypeError, match="'rate' is of type float"):
            tierce.Elastic({"rate": 0.1})
        with pytest.raises(TypeError, match="'rules' cannot be pickled"):
            tierce.Elastic({"rules": [lambda: 0]})
        with pytest.raises(ValueError, match="min_ranks is 0"):
            tierce.Elastic({}, min_ranks=0)
        job = tierce.Elastic({})
        with pytest.raises(RuntimeError, match="as planned"), job.attempt():
            raise RuntimeError("as planned")
        with pytest.raises(RuntimeError, match="only once"), job.attempt() as attempt:
            assert attempt.commit()
            attempt.commit()
        assert job.step == 1
        job.close()
        assert not dist.is_initialized() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    cluster.found(2, body)
    assert cluster.end() == [0, 0]
