def get_config():
    return {
        "data": "dataset.yaml",
        "variants": {"trees": {"lightgbm": {"num_iterations": 5, "num_threads": 1}}},
        "search": {"lightgbm.min_data_in_leaf": {"low": 5, "high": 50}},
        "trials": 2,
        "seeds": 1,
    }
