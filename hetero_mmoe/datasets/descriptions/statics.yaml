# Statics 2011 (PSLC DataShop), as prepared for DKVMN (Zhang et al. 2017): students' answers to an engineering course.
# It has each student's order and no real times, and is split by student. statics.py makes these tables.
impressions: train.parquet
user: student
time: step
calendar: []
features: {question: id}
history:
  delay: 0s  # an answer is marked before the next question is asked
tasks:
  correct: {label: correct}
split: {valid: valid.parquet, test: test.parquet}
