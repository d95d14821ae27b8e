impressions: later.csv
user: user
time: time
features:
  user: id
  item: id
  age: number
  likes: ids
  cuisine: id
tasks:
  click:
    label: click
  spend:
    kind: number
    label: spend
tables:
- path: users.csv
  key: user
- path: items.csv
  key: item
training_only:
- position
history:
  events: events.csv
  engagement: action
  from_impressions: true
  delay: 1s
  features:
  - item
  - cuisine
