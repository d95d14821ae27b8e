# MovieLens-1M (GroupLens; Harper and Konstan 2015; for research only), as in the DCN-V2 paper:
# no ratings of 3, a random 80/10/10 split, and so no time and no history.
# movielens_1m.py makes these tables from the publisher's .dat files.
impressions: ratings.parquet
user: user
tables:
  - {path: users.parquet, key: user}
features: {user: id, film: id, gender: id, age: id, occupation: id, zip: id}
item: film
tasks:
  liked: {label: rating, at_least: 4}
