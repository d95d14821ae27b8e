"""Keeps a model's item counts up to date with the database, in a thread.

A client that posts and then scores sees its post. After a large post, the post itself waits for the counts. A small one
is answered at once, and if a request to score overtakes its update, that request waits.
"""

import logging
import threading
from time import monotonic

from hetero_mmoe.service.database import USERS_AT_A_TIME, Database, FeedPosition, UnavailableError
from hetero_mmoe.service.histories import UserHistories
from hetero_mmoe.service.metrics import Metrics
from hetero_mmoe.service.posted import find_journal_rules
from hetero_mmoe.service.posted_counts import PostedCounts

POLL_SECONDS = 1.0
_MOST_WAIT_SECONDS = 10  # of a post. Its rows are stored by then, so it is answered even if they are not counted yet
_FEW_ROWS = 32  # of a post that does not wait. Counting them takes a few milliseconds
_MOST_READER_WAIT_SECONDS = 1.0
_PAUSE_SECONDS = 0.05  # between updates that nobody waits for, so that a burst of small posts shares one
_LONG_UPDATE_SECONDS = 0.1


class LiveCounts:
    """Replaces `histories.server` whenever posted events have changed. For a model without counts, it does nothing."""

    def __init__(self, histories: UserHistories, database: Database, metrics: Metrics) -> None:
        """Reads all journals."""
        self._histories = histories
        self._database = database
        self._metrics = metrics
        self._logged_server = histories.server
        self._posted: PostedCounts | None = None
        self._position = FeedPosition("", 0)
        self._has_log = False
        self._updated_at = monotonic()

        self._turn = threading.Condition()  # guards the next seven. The thread's updates are numbered from 1
        self._wanted = 0  # by a caller who is waiting
        self._owed = 0  # to a post that did not wait
        self._owed_until = 0.0  # from then on, no reader waits for it
        self._begun = 0
        self._begun_at = 0.0
        self._finished = 0
        self._is_closed = False
        self._thread = threading.Thread(target=self._follow_feed, name="item counts", daemon=True)
        self._update()

    def start(self) -> None:
        """Catches up with what has changed since the journals were read, and goes on doing so until `close`."""
        if self._posted:
            self._thread.start()
            self.catch_up()

    def catch_up(self) -> None:
        """Returns once the counts have all that was written before. Callers who come together share one update."""
        if not self._thread.is_alive():
            return
        with self._turn:
            self._wanted = self._begun + 1  # an update that is under way may have missed the caller's write
            wanted = self._wanted
            self._turn.notify_all()
            self._turn.wait_for(lambda: self._is_closed or self._finished >= wanted, _MOST_WAIT_SECONDS)

    def note_post(self, rows: int) -> None:
        """Sees to it that the counts have a post that was just written, once `wait_for_posts` has returned."""
        if not self._thread.is_alive():
            return
        with self._turn:
            now = monotonic()
            is_held_up = self._begun > self._finished and now - self._begun_at > _LONG_UPDATE_SECONDS
            if rows <= _FEW_ROWS and not is_held_up:
                if self._owed <= self._begun:
                    self._owed = self._begun + 1
                    self._owed_until = now + _MOST_READER_WAIT_SECONDS
                    self._turn.notify_all()
                return
        self.catch_up()

    def wait_for_posts(self) -> None:
        """Returns at once, unless the counts still lack a post that did not wait for them."""
        with self._turn:
            owed = self._owed
            if owed > self._finished:
                self._wanted = max(self._wanted, owed)
                self._turn.notify_all()
                self._turn.wait_for(lambda: self._is_closed or self._finished >= owed, self._owed_until - monotonic())

    def measure_age(self) -> float:
        """Returns for how many seconds the counts may have lacked a posted row."""
        return monotonic() - self._updated_at if self._posted else 0.0

    def close(self) -> None:
        with self._turn:
            self._is_closed = True
            self._turn.notify_all()
        if self._thread.is_alive():
            self._thread.join()

    def _follow_feed(self) -> None:
        while True:
            with self._turn:
                self._finished = self._begun
                self._turn.notify_all()
                self._turn.wait_for(self._is_awaited, _PAUSE_SECONDS)
                self._turn.wait_for(lambda: self._is_awaited() or self._owed > self._begun, POLL_SECONDS)
                if self._is_closed:
                    return
                self._begun += 1
                self._begun_at = monotonic()
            try:
                self._update()
            except UnavailableError:
                pass  # the last counts stay in use, and their age shows in the metrics
            except Exception:
                logging.getLogger(__name__).exception("The item counts could not be updated.")

    def _is_awaited(self) -> bool:
        return self._is_closed or self._wanted > self._begun

    def _update(self) -> None:
        if self._logged_server.item_counts is None or not find_journal_rules(self._logged_server.description):
            return
        started = monotonic()
        position = self._database.feed_position()  # first, so that the next update reads all that comes meanwhile
        has_log = self._histories.has_log()  # `rebuild` may give an export the items that posted ones follow
        has_lost_writes = position.epoch != self._position.epoch or position.number < self._position.number

        posted = self._posted
        if posted is None or has_lost_writes or has_log != self._has_log:
            posted = PostedCounts(self._logged_server, self._histories, self._database, self._metrics.uncounted.inc)
            for users in self._database.users():
                posted.read_users(users)
        elif position != self._position:
            users = self._database.changed_users(self._position.number)
            for start in range(0, len(users), USERS_AT_A_TIME):
                posted.read_users(users[start : start + USERS_AT_A_TIME])

        self._histories.server = posted.build_server()
        self._posted = posted
        self._position = position
        self._has_log = has_log
        self._updated_at = started
