# MovieLens-1M (GroupLens; Harper and Konstan 2015; for research only), as in SASRec's paper: every rating is an
# event, and films with fewer than five are left out. movielens_1m.py makes the table, with each user's order as time.
user: user
time: order
calendar: []
item: film
history: {events: ratings.parquet}
tasks:
  next: {kind: next_item, repeats: false}
split: leave_one_out
