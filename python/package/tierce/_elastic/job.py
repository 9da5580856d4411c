"""`tierce.Elastic`: attempts at steps, and what the members do between them.

All members make the same calls in the same order, whatever each was doing when a rank was lost:

- after a loss: shrink, take a roll, make the default group;
- after a growth: make the default group, as the newcomers do;
- then, before the next attempt: take a roll and send state, until a roll shows that all have it.
"""

import contextlib
import enum
import json
import logging
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _native as native
from .._errors import backend_error
from .members import Members
from .notice import Notice
from .parallel import DataParallel
from .parcel import as_bytes
from .state import State
from .transfer import Route, choose_route

_log = logging.getLogger("tierce")
# How often a job with too few ranks looks for newcomers, in seconds.
_WAITING_PERIOD = 0.05


class _Standing(enum.IntEnum):
    """How good a rank's state is."""

    # A newcomer's is only a shape to fill.
    NONE = 0
    # It is the rank's own: from before the job began, or from a step that a loss cut short after its commit.
    OWN = 1
    SHARED = 2


class _Entry(NamedTuple):
    """One rank's line in a roll."""

    step: int
    standing: int
    # Whether it has the whole result of its step, and has entered the commit.
    is_prepared: int
    digest: int
    min_ranks: int
    # A checksum of PyTorch's version.
    pytorch: int = zlib.crc32(torch.__version__.encode())


class Attempt:
    """One try at a step. `Elastic.attempt` makes it."""

    def __init__(self, job: "Elastic") -> None:
        self._job = job
        self.outcome: bool | None = None
        self.is_open = True

    def commit(self) -> bool:
        """Returns True if every member applies this step, and then `job.step` has advanced.

        It returns False if a rank was lost too early, or has ended its attempt without a commit.
        Call it once the gradients are whole, and change the state only after it has returned True.
        """
        if not self.is_open or self.outcome is not None:
            raise RuntimeError("an attempt is committed only once, inside its `with` block")
        self.outcome = False
        self.outcome = self._job._commit()
        return self.outcome


class Elastic:
    """A job whose ranks may come and go. It starts one, or joins the one that `TIERCE_JOIN` names.

    `state` names what all members must hold alike: modules, optimizers, tensors, dicts, lists, and
    anything else with `state_dict` and `load_state_dict`. When this returns, the rank has the job's
    state, and the default process group is the job's members.

    With fewer than `min_ranks` members, the job waits for more. `step` is the number of the first
    step, for a job that resumes from a checkpoint. A newcomer takes both from the job.
    """

    def __init__(self, state: Mapping[str, Any], *, min_ranks: int = 1, step: int = 0) -> None:
        for name, value, least in ("min_ranks", min_ranks, 1), ("step", step, 0):
            if not isinstance(value, int) or value < least:
                raise ValueError(f"{name} is {value!r}: expected a whole number from {least} up")
        if dist.is_initialized():
            raise RuntimeError(
                "tierce.Elastic makes the default process group: do not call init_process_group"
            )
        self._state = State(state)
        self._digest = self._state.digest()
        self._step = step
        self._min_ranks = min_ranks
        self._members = Members()
        self._notice = Notice()
        self._standing = _Standing.NONE if self._members.is_newcomer else _Standing.OWN
        self._attempt: Attempt | None = None
        # What must be done before the next attempt.
        self._has_default_group = False
        self._is_settled = False
        self._has_newcomers = False
        # What the latest commit has shown.
        self._has_leavers = False
        self._is_leaving = False
        self._is_closed = False
        try:
            self._settle()
        except BaseException:
            self.close()
            raise

    @property
    def step(self) -> int:
        """How many steps have been committed."""
        return self._step

    @property
    def rank(self) -> int:
        """This process's place among the current members. It can change from one attempt to the next."""
        return self._members.rank

    @property
    def size(self) -> int:
        """How many members there are now."""
        return self._members.size

    @property
    def generation(self) -> int:
        """A number that changes whenever the members do. Other process groups must then be made anew."""
        return self._members.generation

    def data_parallel(self, model: nn.Module, **options: Any) -> DataParallel:
        """Wraps `model` as `DistributedDataParallel` would, with its options, for whoever the members are."""
        return DataParallel(model, self._members, options)

    @contextlib.contextmanager
    def attempt(self) -> Iterator[Attempt]:
        """Admits newcomers, and gives them the state. If a rank is lost, the block ends quietly.

        After `SIGTERM`, the end of the next committed attempt raises `SystemExit(0)`.
        """
        if self._is_closed or self._attempt is not None:
            raise RuntimeError(
                "this rank has left its job" if self._is_closed else "attempts cannot be nested"
            )
        self._settle()
        buffers = self._state.buffers()
        saved = [buffer.clone() for buffer in buffers]
        attempt = self._attempt = Attempt(self)
        is_cut_short = False
        self._members.watch(True)
        try:
            yield attempt
            if attempt.outcome is None:
                # Other ranks may be committing, so this makes the same calls, and votes against.
                self._share_buffers()
                self._vote()
        except Exception as error:
            # After a recovery inside the commit, the old groups stay until here, and fail every call.
            has_recovered = not self._has_default_group
            if self._is_closed or not _is_from_call(error):
                raise
            if not (has_recovered or self._members.has_lost_one()):
                raise
            if attempt.outcome:
                self._standing = _Standing.OWN
            is_cut_short = True
            if not has_recovered:
                self._recover(error)
        finally:
            attempt.is_open = False
            self._attempt = None
            if not attempt.outcome:
                _assign(self._state.buffers(), saved)
            # A loop that zeroes them only after its update would add them to those of its next try.
            if is_cut_short or attempt.outcome is False:
                self._state.clear_gradients()
            if not self._is_closed:
                self._members.watch(False)
        self._part()
        self._regroup()

    def close(self) -> None:
        """Leaves the job, and destroys the process groups. The end of the program does the same."""
        if not self._is_closed:
            self._is_closed = True
            self._notice.withdraw()
            self._members.leave()

    def _commit(self) -> bool:
        is_prepared = False
        try:
            self._members.await_calls()
            self._share_buffers()
            is_prepared = True
            is_agreed = self._vote(commits=True)
        except dist.DistBackendError as error:
            if not self._members.has_lost_one():
                raise
            return self._recover(error, is_prepared)
        self._step += is_agreed
        return is_agreed

    def _share_buffers(self) -> None:
        """Gives all members rank 0's buffers, as DDP does."""
        buffers = [buffer for buffer in self._state.buffers() if buffer.numel()]
        if not buffers or self.size == 1:
            return
        flat = torch.cat(
            [as_bytes(buffer.contiguous()).to(buffers[0].device) for buffer in buffers]
        ).cpu()
        Route.broadcast(self._members, 0).move([flat])
        if self.rank != 0:
            parts = flat.to(buffers[0].device).split([buffer.nbytes for buffer in buffers])
            pairs = zip(parts, buffers, strict=True)
            _assign(
                buffers, [part.clone().view(like.dtype).view(like.shape) for part, like in pairs]
            )

    def _vote(self, commits: bool = False) -> bool:
        """The one call that an attempt adds to the program's own. Returns whether all ranks commit."""
        wants_to_leave = self._notice.has_come
        own = [self._members.count_newcomers(), wants_to_leave, commits]
        newcomers, leavers, committers = self._members.sum(own)
        self._has_newcomers = newcomers > 0
        # The last holders of the state stay for one more step, to hand it to those who are waiting.
        must_stay = leavers == self.size and self._has_newcomers
        self._has_leavers = leavers > 0 and not must_stay
        self._is_leaving = wants_to_leave and not must_stay
        if self._is_leaving and leavers == self.size and self.rank == 0:
            _log.warning("every rank is leaving on SIGTERM, so the job ends with this step")
        return committers == self.size

    def _part(self) -> None:
        """Lets go of the ranks that the latest vote has shown to be leaving."""
        if self._is_leaving:
            _log.info("leaving the job after step %d, on SIGTERM", self._step)
            self.close()
            raise SystemExit(0)
        if self._has_leavers:
            self._recover(None)

    def _recover(self, error: Exception | None, is_prepared: bool = False) -> bool:
        """Goes on with the ranks that are left. Returns whether this one is to apply its prepared step."""
        self._is_settled = self._has_default_group = self._has_leavers = False
        # Newcomers wait until the members know where they stand.
        self._has_newcomers = False
        while True:
            self._members.watch(False)
            try:
                self._members.shrink(abort=error is not None)
            except BaseException:
                self.close()
                raise
            try:
                roll = self._take_roll(is_prepared)
                break
            except dist.DistBackendError as further:
                if not self._members.has_lost_one():
                    raise
                error = further
        holders = [(each.step, bool(each.is_prepared)) for each in roll if each.standing]
        is_committed = is_prepared and native.applies_step(self._step, holders)
        self._step += is_committed
        if self.rank == 0:
            cause = "a rank has left" if error is None else str(error).partition("\n")[0]
            _log.warning("going on from step %d with %d ranks: %s", self._step, self.size, cause)
        return is_committed

    def _regroup(self) -> None:
        """Makes the default process group anew, if the members have changed."""
        while not self._has_default_group:
            try:
                self._members.make_default_group()
                self._has_default_group = True
            except dist.DistBackendError as error:
                if not self._members.has_lost_one():
                    raise
                self._recover(error)

    def _take_roll(self, is_prepared: bool = False) -> list[_Entry]:
        own = _Entry(self._step, self._standing, is_prepared, self._digest, self._min_ranks)
        return [_Entry(*row) for row in self._members.gather(own)]

    def _settle(self) -> None:
        """Returns once there are enough members, who all have the state."""
        has_warned = False
        while True:
            try:
                if self._has_newcomers and self._members.grow():
                    self._is_settled = self._has_default_group = False
                self._has_newcomers = False
                self._regroup()
                if not self._is_settled:
                    self._spread_state()
                    continue
                if self.size >= self._min_ranks:
                    return
                if self.rank == 0 and not has_warned:
                    _log.warning(
                        "waiting for more ranks: there are %d of %d", self.size, self._min_ranks
                    )
                    has_warned = True
                time.sleep(_WAITING_PERIOD)
                self._vote()
                self._part()
            except dist.DistBackendError as error:
                if self._is_closed or not self._members.has_lost_one():
                    raise
                self._recover(error)

    def _spread_state(self) -> None:
        """Takes a roll, and makes one round of transfers if that shows any to be needed."""
        roll = self._take_roll()
        merits = [(each.standing > _Standing.NONE, each.step, each.standing) for each in roll]
        first = merits.index(max(merits))
        best = roll[first]
        if best.standing == _Standing.NONE:
            self.close()
            raise backend_error("every rank that had the job's state has been lost")
        if any(each.digest != best.digest for each in roll):
            return self._refuse_mismatches(first, best.digest)

        self._min_ranks = best.min_ranks
        self._members.have_one_pytorch = all(each.pytorch == best.pytorch for each in roll)
        is_shared = best.standing == _Standing.SHARED
        holders = (
            [rank for rank, merit in enumerate(merits) if merit == merits[first]]
            if is_shared
            else [first]
        )
        if self.rank in holders:
            self._standing = _Standing.SHARED
        self._is_settled = len(holders) == self.size
        route = None if self._is_settled else choose_route(self._members, holders)
        if route is not None:
            parcels = route.move_parcels(self._state.pack() if route.is_source else [])
            if not route.is_source:
                self._state.load(parcels)
                self._step = best.step
                self._standing = _Standing.SHARED
        return None

    def _refuse_mismatches(self, source: int, digest: int) -> None:
        own = json.dumps(self._state.description()).encode()
        theirs = json.loads(Route.broadcast(self._members, source).move_bytes(own))
        if self._digest != digest:
            self.close()
            raise self._state.refusal(theirs)
        self._recover(backend_error("a rank was refused, since its state does not match the job's"))


def _is_from_call(error: Exception) -> bool:
    """DDP and futures pass on only the text of a call's error, in a `RuntimeError`."""
    has_words = any(words in str(error) for words in (" was lost ", " was aborted by "))
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and has_words)


def _assign(targets: list[Tensor], values: list[Tensor]) -> None:
    for target, value in zip(targets, values, strict=False):
        # This leaves alone the version that autograd checks, as batch normalisation itself does.
        target.data.copy_(value)
