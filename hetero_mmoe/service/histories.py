"""Users' states for one model, from the events of the model's log and those that were posted.

A saved state only saves time. It comes in a snapshot that says how much of the journal it has read, so any snapshot
is right, whichever request or replica saved it last. Where it cannot simply go on, as after a late event, it is built
again. Its checksum covers the user's revision, so an erasure or a corrected label ends it on every replica.
"""

import contextlib
import dataclasses
import functools
import struct
import time
from collections.abc import Iterable, Sequence

import numpy as np
import xxhash

from hetero_mmoe import __version__
from hetero_mmoe.data import ids
from hetero_mmoe.data.catalogue import LATEST
from hetero_mmoe.data.clock import format_time
from hetero_mmoe.data.event_keys import repeated
from hetero_mmoe.errors import InputError
from hetero_mmoe.service import journal
from hetero_mmoe.service.database import Database, Derived, Revision, UnavailableError
from hetero_mmoe.service.erasure import tombstone_time, without_erased
from hetero_mmoe.service.old_journals import convert_old_journals
from hetero_mmoe.service.posted import find_journal_rules
from hetero_mmoe.service.signature import claim_database
from hetero_mmoe.service.snapshots import Snapshot, pack_events, pack_snapshot, unpack_events, unpack_snapshot
from hetero_mmoe.service.state_cache import StateCache
from hetero_mmoe.serving.featuriser import Featurised, Featuriser, merge_events
from hetero_mmoe.serving.server import Server
from hetero_mmoe.serving.state import UserState
from hetero_mmoe.tables.times import DAY, HOUR

_MOST_PENDING = 4096  # events in a snapshot that is saved
_ROWS_AT_A_TIME = 4096
_WHOLE_LOG = ids.MISSING  # no user has this key. Under it, `rebuild` marks that it has written all the others
_REBUILD = "Run `rebuild` with the export's workdir and this --states."


class _DamagedLogError(UnavailableError):
    """The copy of a user's logged events, which `rebuild` made for an export, fails its checksum."""


class UserHistories:
    """Keeps the states of `server`'s users in a database.

    Attributes:
        server: `LiveCounts` replaces it by copies that differ only in their item counts.
    """

    def __init__(self, server: Server, database: Database) -> None:
        self.server = server
        self.model = server.identity.hex()
        self._featuriser = server.featuriser
        self._rules = server.description.history
        self._database = database
        self._snapshots = StateCache(database, self.model)
        self._model_stamp = server.identity + _hash_side_tables(self._featuriser)
        self._needs_log = False

    def join_database(self, without_log: bool = False, is_same_log: bool = False) -> list[str]:
        """Refuses a model that does not fit the database. Returns notices of the history that the model lacks."""
        if not self._rules:
            if find_journal_rules(self.server.description):
                claim_database(self._featuriser, self._database, is_same_log)
                convert_old_journals(self._featuriser, self._database)
            self._database.upgrade()
            return []
        self._needs_log = self.has_log()
        if not self._needs_log:
            self._refuse_export(without_log)
        claim_database(self._featuriser, self._database, is_same_log)
        convert_old_journals(self._featuriser, self._database)
        self._database.use(self.model)
        if not self._needs_log:
            return ["The export has no log, so users have only the events that are posted."]
        return self._note_period()

    def fetch_state(self, user: int, cutoff: int) -> tuple[UserState, bool]:
        """Returns the state of a user's events before `cutoff`, and whether it had to be built from all of them."""
        if not self._rules or user == ids.MISSING:
            return self.server.initial_state, False
        (revision,) = self._database.revisions([user])  # first, so that any later change outdates what is saved below
        stamp = self._make_stamp(revision)
        saved = unpack_snapshot(self._snapshots.get(user), stamp, self.server.identity, user)

        snapshot = None
        if saved and saved.latest < cutoff:
            snapshot = self._read_new_entries(user, saved)
        is_rebuilt = snapshot is None
        if snapshot is None:
            snapshot = self._read_all_events(user, self._read_logged_events(user, revision))

        snapshot = self._advance_to_present(snapshot, cutoff)
        if _is_worth_saving(snapshot, saved):
            self._snapshots.put(user, Derived(pack_snapshot(snapshot, stamp), revision.erased_until))
        state = self._advance(snapshot, cutoff).state
        if state.user != user:  # a replica with another model may have filed an entry here under another spelling
            state = dataclasses.replace(state, user=user)
        return state, is_rebuilt and state.events > 0

    def erase(self, users: Iterable[int]) -> set[int]:
        """Returns those of the users who had a history."""
        times = {}
        in_log = set()
        for user in users:
            logged = self.read_undamaged_log(user, *self._database.revisions([user])) if self._rules else None
            times[user] = tombstone_time(logged)
            if logged:
                in_log.add(user)
        posted = self._database.erase(times)
        return in_log | {user for user, entries in posted.items() if entries}

    def read_undamaged_log(self, user: int, revision: Revision) -> Featurised | None:
        """Returns a user's logged events, for work that a damaged copy of them must not stop."""
        with contextlib.suppress(_DamagedLogError):
            return self._read_logged_events(user, revision)
        return None

    def rebuild(self, users: Sequence[int]) -> None:
        """Writes the states of some users of the log, and their events of it, which an export will need."""
        logs = {}
        snapshots = {}
        revisions = self._database.revisions(users)
        for user, revision, events in zip(users, revisions, self._featuriser.read_logged_histories(users), strict=True):
            logged = without_erased(self.server.description, events, revision.erased_until)
            if logged:
                snapshot = self._advance_to_present(self._read_all_events(user, logged), LATEST)
                logs[user] = Derived(pack_events(logged, self.server.identity), revision.erased_until)
                snapshots[user] = Derived(pack_snapshot(snapshot, self._make_stamp(revision)), revision.erased_until)
        self._database.put(self.model, "log", logs)
        self._database.put(self.model, "state", snapshots)

    def mark_rebuilt(self) -> None:
        self._database.put(self.model, "log", {_WHOLE_LOG: Derived(b"", 0)})

    def has_log(self) -> bool:
        """Raises if an export had its log in the database, and has lost it."""
        if self._featuriser.log is not None or self._database.get(self.model, "log", _WHOLE_LOG) is not None:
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

    def _make_stamp(self, revision: Revision) -> bytes:
        """Returns all that a user's snapshot depends on, besides the length of the journal."""
        return self._model_stamp + struct.pack("<?qq", self.has_log(), *revision)

    def _read_logged_events(self, user: int, revision: Revision) -> Featurised | None:
        if self._featuriser.log is None:
            logged = self._read_copied_events(user)
        else:
            logged = self._featuriser.read_logged_events(user)
        return without_erased(self.server.description, logged, revision.erased_until)

    def _read_copied_events(self, user: int) -> Featurised | None:
        """Returns the logged events that `rebuild` put into the database for an export."""
        data = self._database.get(self.model, "log", user)
        if data is None:
            return None
        events = unpack_events(data, self.server.identity)
        if events is None:
            raise _DamagedLogError(f"This user's logged events are damaged in the database. {_REBUILD}")
        return events

    def _read_new_entries(self, user: int, snapshot: Snapshot) -> Snapshot | None:
        """Returns the snapshot with the journal's newer entries, or None if one may repeat or precede its events."""
        entries = self._database.rows(user, snapshot.entries_read)
        if not entries:
            return snapshot
        posted = journal.events_of(self._featuriser, entries)
        if posted:
            is_late = posted.time[0] <= snapshot.latest
            may_be_pending = snapshot.pending and np.isin(posted.time, snapshot.pending.time).any()
            if is_late or may_be_pending:
                return None
        pending = merge_events([snapshot.pending, posted])
        return Snapshot(snapshot.state, snapshot.entries_read + len(entries), pending)

    def _read_all_events(self, user: int, logged: Featurised | None) -> Snapshot:
        """Returns a snapshot in which all of a user's events are pending. One that is logged and posted counts once."""
        entries = self._database.rows(user, 0)
        posted = journal.events_of(self._featuriser, entries)
        if posted and logged:
            assert posted.key is not None and logged.key is not None
            posted = posted.select(~repeated(posted.key, logged.key))
        return Snapshot(self.server.initial_state, len(entries), merge_events([logged, posted]))

    def _advance_to_present(self, snapshot: Snapshot, cutoff: int) -> Snapshot:
        """Returns the snapshot to save. It stops at the present, since the next request may see nothing later."""
        assert self._rules is not None
        present_cutoff = time.time_ns() // 1000 - self._rules.delay
        return self._advance(snapshot, min(cutoff, present_cutoff))

    def _advance(self, snapshot: Snapshot, cutoff: int) -> Snapshot:
        """Returns the snapshot whose state has taken in the pending events before `cutoff`."""
        pending = snapshot.pending
        if pending is None or pending.time[0] >= cutoff:
            return snapshot
        due = int(pending.time.searchsorted(cutoff))
        state = self.server.update_state(snapshot.state, pending.select(slice(due)))
        still_pending = pending.select(slice(due, None)) if due < len(pending.time) else None
        return Snapshot(state, snapshot.entries_read, still_pending)


def _is_worth_saving(snapshot: Snapshot, saved: Snapshot | None) -> bool:
    """A request about the past gives an older snapshot than the saved one, and may leave most events pending."""
    if snapshot is saved or not snapshot.state.events:
        return False
    if saved and snapshot.latest < saved.latest:
        return False
    return snapshot.pending is None or len(snapshot.pending.time) <= _MOST_PENDING


def _hash_side_tables(featuriser: Featuriser) -> bytes:
    """Posted events are joined with the side tables, so a state holds only for their content, and for one release."""
    digest = xxhash.xxh3_128(__version__.encode())
    for side in featuriser.sides:
        for slot, column in sorted(side.items()):
            pool = featuriser.pools.get(slot)
            width = int(pool.lengths(column).max()) if pool else 0
            for rows in np.array_split(column, len(column) // _ROWS_AT_A_TIME + 1):
                cells = pool.take(rows, width) if pool else rows
                digest.update(cells.tobytes())
    return digest.digest()
