impressions: shown.csv
user: user
time: time
features:
  item: id
  price: number
  tags: ids
  photo: vector
tasks:
  click:
    label: click
tables:
- path: items.csv
  key: item
  time: since
history:
  delay: 1s
