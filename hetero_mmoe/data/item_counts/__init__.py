"""Item counts: what is happening to an item among all users, as of any time. docs/model.md has the reasons.

settings.py   what a model counts, and whether its log allows that
events.py     a log's events, as they are counted
index.py      decayed sums by key, as of any time
counts.py     the counts of a log, and of the events that came later
repeats.py    recognises a logged event that is given again
periods.py    counts a whole log, a period at a time
features.py   the counts as a ranker's input
column.py     gives those to the rows of a log
"""
