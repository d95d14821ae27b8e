user: user
time: time
tasks:
  next:
    kind: next_item
item: item
history:
  events: later.csv
