# Clicks on Globo.com's news portal (Moreira et al. 2018; for research and education): the next article that a user reads.
# globo.py makes the table, from an eighth of the users. The last fifth is validation and test.
user: user_id
time: click_timestamp
item: click_article_id
history: {events: clicks.parquet}
tasks:
  next: {kind: next_item, repeats: false}
