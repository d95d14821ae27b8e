"""What a next-item model adds to serving. It is a model's only network, or one that a ranker trained first.

served.py       `ServedRecommender`, which a `Server` holds: its parts of a user's state, its top K, and its scores
catalogue.py    the items that it may recommend: in an export, and after a newer side table
inputs.py       which fields it reads, and which ones it computes for a ranker
live.py         its Flax model as a `Runtime`
item_sets.py    the items that a request names, as in `among`
retrieval.py    its top K as a ranker's candidates
recommend.py    the top K of many users at once
similar.py      the nearest items of many items at once
item_tables.py  the tables of items that those two take
"""
