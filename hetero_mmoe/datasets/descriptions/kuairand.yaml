# KuaiRand-Pure (Kuaishou; Gao et al. 2022; CC BY-SA 4.0): the standard logs and the two side tables.
# These are short videos, not ads: a long view after a click stands in for an order.
impressions: log_standard_*_pure.csv*
user: user_id
time: time_ms
timezone: Asia/Shanghai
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
  from_impressions: true
  features: [video_id, author_id, tag, video_duration, tab]
  delay: 0s  # a view's outcome is known by the time the user swipes to the next video
tasks:
  click: {label: is_click}
  long_view: {label: long_view, given: click}
