# Complete Journey (84.51°, through the R package completejourney; CC0): the products of a household's next basket.
# complete_journey.py makes the tables, from the households with even ids. The last fifth is validation and test.
user: household_id
time: transaction_timestamp
item: product_id
tables:
  - {path: products.parquet, key: product_id}
features: {product_id: id, product_type: id, product_category: id, manufacturer_id: id}
history: {events: purchases.parquet}
tasks:
  next: {kind: next_item}
