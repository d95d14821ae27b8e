# Amazon's 5-core reviews (McAuley et al. 2015; for research), as prepared for S3-Rec (Zhou et al. 2020).
# amazon.py makes these tables. The files have no times, only each user's order.
user: user
time: order
calendar: []
item: item
tables:
  - {path: items.parquet, key: item}
features: {item: id, attributes: ids}  # the brand and the categories
history: {events: reviews.parquet}
tasks:
  next: {kind: next_item, repeats: false}
split: leave_one_out
