# Frappe (Baltrunas et al. 2015; for research only), as BARS's Frappe_x1: apps used in a context, and drawn negatives.
impressions: train.csv
features: {
  user: id, item: id, daytime: id, weekday: id, isweekend: id, homework: id, cost: id, weather: id, country: id, city: id}
tasks:
  used: {label: label, at_least: 1}
split: {valid: valid.csv, test: test.csv}
