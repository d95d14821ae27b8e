# MovieLens latest-small (GroupLens; Harper and Konstan 2015; for non-commercial use).
# A rating of 4 or more stands in for a click, and a 5 among those for an order.
impressions: ratings.csv*
user: userId
time: timestamp
time_format: s
tables:
  - {path: movies.csv*, key: movieId}
features: {movieId: id, genres: ids}
history:
  from_impressions: true
  features: [movieId, genres]
  outcomes: {rating: number}
  delay: 0s  # a rating is known as soon as it is given
tasks:
  liked: {label: rating, at_least: 4}
  loved: {label: rating, at_least: 5, given: liked}
split: {valid: 0.1, test: 0.1, per_user: true}
