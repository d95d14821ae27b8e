# KuaiRand-Pure (Kuaishou; Gao et al. 2022; CC BY-SA 4.0): the standard log from 25 April to 4 May 2022,
# and a digest of each user's last 50 impressions before that. docs/datasets.md describes the files.
# These are short videos, not ads: a long view after a click stands in for an order.
impressions: log_standard_*_pure.csv*
user: user_id
time: time_ms
timezone: Asia/Shanghai
calendar: [hour]  # the training rows span one week, so a weekday would only name a date
tables:
  - {path: video_features_basic_pure.csv*, key: video_id}
  - {path: user_features_pure.csv*, key: user_id}
features:
  video_id: id
  author_id: id
  tag: ids
  video_duration: number
  upload_type: id
  tab: id
  user_active_degree: id
  follow_user_num: number
  register_days: number
item: video_id
history:
  events: earlier_events.parquet
  engagement: engagement
  from_impressions: true
  features: [video_id, author_id, tag, video_duration, tab]
  outcomes: {play_time_ms: number, is_like: id, long_view: id}  # of earlier events only
  delay: 0s  # a view's outcome is known by the time the user swipes to the next video
tasks:
  click: {label: is_click}
  long_view: {label: long_view, given: click}
split: {valid: 2022-05-02, test: 2022-05-03}
