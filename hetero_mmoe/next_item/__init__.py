"""The recommender: its model, batches, loss, ranks and corrections, and the scores that it lends to a ranker."""
