# Complete Journey (84.51°, through the R package completejourney; CC0): a year of groceries.
# complete_journey.py makes these tables from the publisher's, and says how candidates are drawn.
impressions: candidates.parquet
user: household_id
time: transaction_timestamp
tables:
  - {path: products.parquet, key: product_id}
features: {product_id: id, product_type: id, product_category: id, manufacturer_id: id}
item: product_id
history:
  events: purchases.parquet
  delay: 0s  # a basket is known at the till, and its products share one instant, so none sees another
tasks:
  repurchase: {label: bought}
