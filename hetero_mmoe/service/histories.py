"""A user's history for one model: the events of the model's log, and those that were posted.

A state only saves time. It says how much of the journal it has read, so any state that was saved is right, whichever
request or replica saved it last. Where it cannot simply go on, as after a late event, it is built again. Its checksum
covers the user's revision, so an erasure or a corrected label ends it on every replica.
"""

import contextlib
import functools
import struct
import time
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from hetero_mmoe import __version__
from hetero_mmoe.data import ids
from hetero_mmoe.data.batching.totals import NEVER
from hetero_mmoe.data.catalogue import LATEST
from hetero_mmoe.data.clock import format_time
from hetero_mmoe.data.event_keys import repeated
from hetero_mmoe.errors import InputError
from hetero_mmoe.service import journal
from hetero_mmoe.service.database import Database, Derived, Revision, UnavailableError
from hetero_mmoe.service.erasure import tombstone_time, without_erased
from hetero_mmoe.service.old_journals import convert_old_journals
from hetero_mmoe.service.packed import packed, unpacked
from hetero_mmoe.service.signature import claim_database
from hetero_mmoe.service.state_cache import StateCache
from hetero_mmoe.serving.predictor import Kept, Predictor
from hetero_mmoe.serving.requests import Featurised, Featuriser, in_time_order
from hetero_mmoe.tables.times import DAY, HOUR

_MOST_PENDING, _ROWS_AT_A_TIME = 4096, 4096
_WHOLE_LOG = ids.MISSING  # no user has this key. Under it, `rebuild` marks that it has written all the others
_REBUILD = "Run `rebuild` with the export's workdir and this --states."


class Found(NamedTuple):
    kept: Kept
    events: int
    is_rebuilt: bool


class _State(NamedTuple):
    kept: Kept
    latest: int  # the time of the last event in `kept`
    events: int  # in `kept`
    entries: int  # of the journal, that it has read
    pending: Featurised | None  # the events after `latest`, such as outcomes that are not known yet


class Histories:
    def __init__(self, predictor: Predictor, database: Database) -> None:
        self._predictor = predictor
        self._featuriser = predictor.featuriser
        self._rules = predictor.description.history
        self._database = database
        self._model = predictor.identity.hex()
        self._states = StateCache(database, self._model)
        self._model_stamp = predictor.identity + _digest_of_tables(self._featuriser)
        self._needs_log = False

    def join_database(self, without_log: bool = False, is_same_log: bool = False) -> list[str]:
        """Refuses a model that does not fit the database. Returns notices of the history that the model lacks."""
        if not self._rules:
            self._database.upgrade()
            return []
        self._needs_log = self.has_log()
        if not self._needs_log:
            self._refuse_export(without_log)
        claim_database(self._featuriser, self._database, is_same_log)
        convert_old_journals(self._featuriser, self._database)
        self._database.use(self._model)
        if not self._needs_log:
            return ["The export has no log, so users have only the events that are posted."]
        return self._note_period()

    def before(self, user: int, cutoff: int) -> Found:
        if not self._rules or user == ids.MISSING:
            return Found(self._predictor.blank, 0, False)
        revision = self._database.revision(user)  # first: whatever changes from now on outdates what is saved below
        stamp = self._stamp(revision)
        saved = self._saved(user, stamp)
        state = self._caught_up(user, saved) if saved and saved.latest < cutoff else None
        settled = self._settled(state or self._from_the_start(user, self._logged(user, revision)), cutoff)
        is_newer = settled is not saved and settled.latest >= (saved.latest if saved else NEVER + 1)
        if is_newer and len(settled.pending.time if settled.pending else ()) <= _MOST_PENDING:
            self._states.put(user, Derived(_packed(settled, stamp), revision.erased_until))
        final = self._advanced(settled, cutoff)
        return Found(final.kept, final.events, state is None and final.events > 0)

    def erase(self, users: Iterable[int]) -> set[int]:
        """Returns those of the users who had a history."""
        times = {}
        in_log = set()
        for user in users:
            logged = None
            with contextlib.suppress(UnavailableError):  # a damaged copy is no reason to keep it
                logged = self._logged(user, self._database.revision(user)) if self._rules else None
            times[user] = tombstone_time(logged)
            if logged:
                in_log.add(user)
        posted = self._database.erase(times)
        return in_log | {user for user, entries in posted.items() if entries}

    def rebuild(self, users: Sequence[int]) -> None:
        """Writes the states of some users of the log, and their events of it, which an export will need."""
        logs = {}
        states = {}
        for user in users:
            revision = self._database.revision(user)
            if logged := self._logged(user, revision):
                copy = zlib.compress(packed(_groups(logged), self._predictor.identity), 1)
                state = self._settled(self._from_the_start(user, logged), LATEST)
                logs[user] = Derived(copy, revision.erased_until)
                states[user] = Derived(_packed(state, self._stamp(revision)), revision.erased_until)
        self._database.put(self._model, "log", logs)
        self._database.put(self._model, "state", states)

    def mark_rebuilt(self) -> None:
        self._database.put(self._model, "log", {_WHOLE_LOG: Derived(b"", 0)})

    def has_log(self) -> bool:
        """Raises if an export had its log in the database, and has lost it."""
        if self._featuriser.log is not None or self._database.get(self._model, "log", _WHOLE_LOG) is not None:
            return True
        if self._needs_log:
            raise UnavailableError(
                f"This export's log is gone from the database, as newer models have come. {_REBUILD}"
            )
        return False

    def _refuse_export(self, without_log: bool) -> None:
        problem = "An export has no log, so its users would be scored without their earlier events."
        if self._database.logged():
            raise InputError(f"{problem} {_REBUILD}")
        if not without_log:
            raise InputError(f"{problem} {_REBUILD} Or, if you post all of their events, pass --without_log.")

    def _note_period(self) -> list[str]:
        """Tells the database the period of the model's log, and returns notices of what other logs had besides."""
        log = self._featuriser.log
        if log is None or len(log.events["time"]) == 1:  # row 0 is blank
            return []
        first = int(log.events["time"][1:].min())
        last = int(log.events["time"][1:].max())
        noted = self._database.logged(first, last)
        when = functools.partial(format_time, timezone=log.description.timezone)
        notices = []
        if first >= min(noted) + DAY:
            notices.append(
                f"This model's log starts on {when(first)[:10]}, and an earlier one's on {when(min(noted))[:10]}. "
                "Users lose the events in between, unless those were posted. `train --init_from` keeps them."
            )
        if last < max(noted) - HOUR:
            notices.append(
                f"This model's log ends at {when(last)}, and another one's at {when(max(noted))}. "
                "Users lose the events in between, unless those were posted. Post them to /events."
            )
        return notices

    def _stamp(self, revision: Revision) -> bytes:
        return self._model_stamp + struct.pack("<?qq", self.has_log(), *revision)

    def _logged(self, user: int, revision: Revision) -> Featurised | None:
        logged = self._copied_log(user) if self._featuriser.log is None else self._featuriser.logged_events(user)
        return without_erased(self._predictor.description, logged, revision.erased_until)

    def _copied_log(self, user: int) -> Featurised | None:
        if (data := self._database.get(self._model, "log", user)) is None:
            return None
        with contextlib.suppress(zlib.error):
            if groups := unpacked(zlib.decompress(data), self._predictor.identity):
                return _events(groups)
        raise UnavailableError(f"This user's logged events are damaged in the database. {_REBUILD}")

    def _saved(self, user: int, stamp: bytes) -> _State | None:
        if not ((data := self._states.get(user)) and (groups := unpacked(data, stamp))):
            return None
        parts = len(Kept._fields)
        kept, (latest, events, entries) = (
            Kept(*(tuple(x.values()) for x in groups[:parts])),
            groups[parts]["at"].tolist(),
        )
        return _State(kept, latest, events, entries, _events(groups[parts + 1 :]))

    def _caught_up(self, user: int, state: _State) -> _State | None:
        """Returns the state with the journal's newer entries, or None if one may repeat or precede an event of it."""
        if not (entries := self._database.rows(user, state.entries)):
            return state
        new = journal.events_of(self._featuriser, entries)
        if new and (new.time[0] <= state.latest or (state.pending and np.isin(new.time, state.pending.time).any())):
            return None
        return state._replace(entries=state.entries + len(entries), pending=in_time_order([state.pending, new]))

    def _from_the_start(self, user: int, logged: Featurised | None) -> _State:
        """Returns a state in which all of a user's events are pending. One that is logged and posted counts once."""
        entries = self._database.rows(user, 0)
        if (posted := journal.events_of(self._featuriser, entries)) and logged:
            posted = posted.where(~repeated(posted.key, logged.key))
        return _State(self._predictor.blank, NEVER, 0, len(entries), in_time_order([logged, posted]))

    def _settled(self, state: _State, cutoff: int) -> _State:
        """Returns the state to save: one that a request of the present may use."""
        return self._advanced(state, min(cutoff, time.time_ns() // 1000 - (self._rules.delay if self._rules else 0)))

    def _advanced(self, state: _State, until: int) -> _State:
        if not state.pending or state.pending.time[0] >= until:
            return state
        taken, left = (state.pending.where((state.pending.time < until) == side) for side in (True, False))
        kept, events = self._predictor.after(state.kept, taken), state.events + len(taken.time)
        return _State(kept, int(taken.time[-1]), events, state.entries, left if len(left.time) else None)


def _digest_of_tables(featuriser: Featuriser) -> bytes:
    """Posted events are joined with the side tables, so a state holds only for their content, and for one release."""
    digest = xxhash.xxh3_128(__version__.encode())
    for slot, column in (entry for side in featuriser.sides for entry in sorted(side.items())):
        width = int(pool.lengths(column).max()) if (pool := featuriser.pools.get(slot)) else 0
        for part in np.array_split(column, len(column) // _ROWS_AT_A_TIME + 1):
            digest.update((pool.take(part, width) if pool else part).tobytes())
    return digest.digest()


def _packed(state: _State, stamp: bytes) -> bytes:
    kept = [{str(i): array for i, array in enumerate(part)} for part in state.kept]
    return packed([*kept, {"at": np.array(state[1:4], np.int64)}, *_groups(state.pending)], stamp)


def _groups(events: Featurised | None) -> list[dict[str, np.ndarray]]:
    if events is None:
        return []
    return [{"user": events.user, "time": events.time, "key": events.key}, events.fields, events.next_item_fields]


def _events(groups: list[dict[str, np.ndarray]]) -> Featurised | None:
    return Featurised(fields=groups[1], next_item_fields=groups[2], **groups[0]) if groups else None
