"""A model's item counts, with the events of all users' journals.

The journals are the only truth: nothing here is stored. Reading a user again puts the journal's events in the place of
those that were counted for that user before. So the counts do not depend on the order of posts, on how often the feed
names a user, or on when the replica started.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt64

from hetero_mmoe.data.item_counts.events import ItemEvents, find_previous_items
from hetero_mmoe.errors import InputError
from hetero_mmoe.service import journal
from hetero_mmoe.service.database import Database, Revision
from hetero_mmoe.service.histories import UserHistories
from hetero_mmoe.serving.recommender.inputs import ITEM
from hetero_mmoe.serving.server import Server


class _Counted(NamedTuple):
    """What the counts have of one journal."""

    revision: Revision
    entries_read: int
    events: bytes  # records of `PostedCounts._record`. Arrays would take several times the memory of a short journal


_NOTHING = _Counted(Revision(0, 0), 0, b"")


class PostedCounts:
    """Begins with a `server` that counts the model's log alone. `skip` is called for each unreadable row."""

    def __init__(
        self, server: Server, histories: UserHistories, database: Database, skip: Callable[[], object]
    ) -> None:
        assert server.item_counts is not None
        self._logged_server = server
        self._server = server
        self._counts = server.item_counts
        self._needs_recount = False
        self._histories = histories
        self._database = database
        self._skip = skip
        self._counted: dict[int, _Counted] = {}
        ids = ("ids", np.uint64, (len(self._counts.settings.fields),))
        self._record = np.dtype([("time", np.int64), ("engagement", np.uint64), ids, ("previous", np.uint64)])

    def read_users(self, users: Sequence[int]) -> None:
        """Brings the counts up to date with some users' journals. If it raises, nothing has changed."""
        # The revisions come first: whatever changes after this is then seen as a change when the user is read again.
        revisions = dict(zip(users, self._database.revisions(users), strict=True))
        before = {user: self._counted.get(user, _NOTHING) for user in users}
        still_valid = {user: known if known.revision == revisions[user] else _NOTHING for user, known in before.items()}
        new_rows = self._database.journals({user: known.entries_read for user, known in still_valid.items()})

        # A journal that has only grown keeps its events, unless a late one can change which item they follow.
        counts_pairs = self._counts.settings.counts_pairs
        kept = {} if counts_pairs else {user: known.events for user, known in still_valid.items() if known.events}
        events = self._extend({user: known for user, known in still_valid.items() if user not in kept}, new_rows)
        if counts_pairs:
            events = events._replace(previous=self._find_previous_items(events, revisions))
        old_events = self._unpack({user: known for user, known in before.items() if user not in kept})
        # Only the events that differ are touched, which are usually a few at the end of a long journal.
        self._counts = self._counts.replace(old_events.without(events), events.without(old_events))

        # Removing an event subtracts it from the sums, but leaves its item listed, and the first and present times.
        # That matters only after an erasure, since a corrected impression keeps its item and its time.
        tombstones = {user: known.revision.erased_until for user, known in before.items() if known.events}
        if any(revisions[user].erased_until != time for user, time in tombstones.items()):
            self._needs_recount = True

        packed = self._pack(events)
        for user, known in still_valid.items():
            entries_read = known.entries_read + len(new_rows[user])
            if entries_read:
                records = kept.get(user, b"") + packed.get(user, b"")
                self._counted[user] = _Counted(revisions[user], entries_read, records)
            else:
                self._counted.pop(user, None)

    def build_server(self) -> Server:
        """Returns the model with the counts of all that has been read."""
        if self._needs_recount:
            assert self._logged_server.item_counts is not None
            events = self._unpack(self._counted)
            self._counts = self._logged_server.item_counts.add(events.with_texts(self._counts.texts))
            self._server = self._logged_server  # since a catalogue never loses an item
            self._needs_recount = False
        if self._server.item_counts is not self._counts:
            self._server = self._server.with_item_counts(self._counts)
        return self._server

    def _extend(self, known: Mapping[int, _Counted], rows: Mapping[int, Sequence[str]]) -> ItemEvents:
        """Returns the events that are known already, and those of the new rows."""
        parts = [self._unpack(known)]
        for part in journal.read_item_events(self._server.featuriser, rows):
            if isinstance(part, InputError):
                self._skip()
            else:
                parts.append(part)
        return ItemEvents.concatenate(parts)

    def _find_previous_items(
        self, posted: ItemEvents, revisions: Mapping[int, Revision]
    ) -> UInt64[np.ndarray, " events"]:
        """A posted event may follow a logged one, so this looks at each user's whole history."""
        parts = [(posted.user, posted.time, posted.ids[:, 0])]
        for user in np.unique(posted.user).tolist():
            logged = self._histories.read_undamaged_log(user, revisions[user])
            if logged:
                parts.append((logged.user, logged.time, logged.next_item_fields[ITEM]))
        users, times, items = map(np.concatenate, zip(*parts, strict=True))
        order = np.lexsort((times, users))
        previous = np.empty_like(items)
        previous[order] = find_previous_items(users[order], times[order], items[order])
        return previous[: len(posted.user)]

    def _pack(self, events: ItemEvents) -> dict[int, bytes]:
        records = np.empty(len(events.user), self._record)
        for name in self._record.names or ():
            records[name] = getattr(events, name)
        order = np.argsort(events.user, stable=True)
        users, starts = np.unique(events.user[order], return_index=True)
        parts = np.split(records[order], starts)[1:]
        return {user: part.tobytes() for user, part in zip(users.tolist(), parts, strict=True)}

    def _unpack(self, counted: Mapping[int, _Counted]) -> ItemEvents:
        records = np.frombuffer(b"".join(known.events for known in counted.values()), self._record)
        lengths = [len(known.events) // self._record.itemsize for known in counted.values()]
        columns = {name: records[name] for name in self._record.names or ()}
        no_texts = np.full(len(records), None)  # the counts have had them
        return ItemEvents(np.array(list(counted), np.uint64).repeat(lengths), **columns, text=no_texts)
