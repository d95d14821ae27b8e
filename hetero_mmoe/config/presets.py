"""Published models by name, for config key `preset`. To add one, add an entry to `PRESETS`."""

from typing import Any, NamedTuple


class Preset(NamedTuple):
    description: str  # one line, with the source
    settings: dict[str, Any]  # by dotted key, as a user would give them


PRESETS = {
    "published": Preset(
        "The ranker as Uber described it, without our additions.",
        {
            "model.aggregates": False,
            "model.encoder": "joint",
            "model.exact_values": 0,
            "model.fm": False,
            "model.item_counts": False,
            "model.match_flags": False,
            "model.next_item_score": False,
            "model.null_slot": False,
            "model.own_losses": False,
            "model.target_product": True,
        },
    ),
}
