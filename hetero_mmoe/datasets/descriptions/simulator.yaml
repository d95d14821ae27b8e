# A simulated food-delivery log. To describe your own, copy this file and change the names.
# Paths are relative to --data_dir, else to this file. Only impressions, features and tasks are required.
impressions: impressions.parquet    # a row for each ad shown
user: user_id
time: time_ms                       # epoch seconds or milliseconds, or dates and times as text
timezone: America/Chicago           # for the local hour and weekday
tables:                             # joined by key to impressions and events
  - {path: stores.parquet, key: store_id}
  - {path: users.parquet, key: user_id}
features:                           # id, ids (several in a cell), number or vector
  store_id: id
  cuisine: id
  tags: ids
  price: number
  rating: number
  store_zone: id
  menu_vector: vector
  distance_km: number
  plan: id
  user_zone: id
history:
  events: events.parquet            # has the user and time columns too
  engagement: action                # click, add_to_cart or order
  features: [store_id, cuisine]     # what an event has in common with a candidate
  delay: 0s                         # how long an event takes to become known
tasks:                              # `truth` is the true probability, which only a simulation has
  click: {label: clicked, truth: true_pctr}
  order: {label: ordered, given: click, truth: true_pcto}
split: {valid: 0.1, test: 0.1}      # the latest rows; or the times where each starts
