"""Finds the leaves that rows reach, with each split tested on all rows at once.

LightGBM takes one row at a time down a tree, and mispredicts every other branch. For small trees and many rows, this
is several times as fast.
"""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Float64, UInt16

Node = dict[str, Any]  # as LightGBM dumps it, fitted without `zero_as_missing`


def find_leaves(node: Node, columns: Float64[np.ndarray, "inputs rows"]) -> UInt16[np.ndarray, " #rows"]:
    """Returns the number of each row's leaf below a node. A leaf gives one number for all rows."""
    if "leaf_value" in node:
        return np.array([node.get("leaf_index", 0)], np.uint16)
    left = find_leaves(node["left_child"], columns)
    right = find_leaves(node["right_child"], columns)
    return right + _goes_left(node, columns[node["split_feature"]]) * (left - right)  # `np.where` would branch


def list_leaf_values(tree: dict[str, Any]) -> Float[np.ndarray, " leaves"]:
    values = np.zeros(tree["num_leaves"])
    nodes = [tree["tree_structure"]]
    while nodes:
        node = nodes.pop()
        if "leaf_value" in node:
            values[node.get("leaf_index", 0)] = node["leaf_value"]
        else:
            nodes += [node["left_child"], node["right_child"]]
    return values


def _goes_left(split: Node, cells: Float64[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
    threshold = split["threshold"]
    if split["decision_type"] == "==":
        return np.isin(cells, [float(code) for code in str(threshold).split("||")])
    # Where training had no gaps, a gap counts as 0.
    gaps_go_left = split["default_left"] if split["missing_type"] == "NaN" else threshold >= 0
    return ~(cells > threshold) if gaps_go_left else cells <= threshold
