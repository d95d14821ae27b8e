"""The default next-item model on the sets that papers use. Their models know an item by its id alone.

python run.py ablate --config=experiments/next_item.py:beauty --data_dir=FOLDER --workdir=runs/next_item_beauty

After the colon comes beauty, sports, toys or movielens_1m; or globo, which has no published figure here.
"""

from ml_collections import ConfigDict

from hetero_mmoe.studies import default_experiment

_RECTOOLS = "RecTools' SASRec"
_PUBLISHED = {  # the source, HR@10 and NDCG@10
    "beauty": (_RECTOOLS, 0.0921, 0.0531),
    "sports": (_RECTOOLS, 0.0569, 0.0314),
    "toys": (_RECTOOLS, 0.0970, 0.0580),
    "movielens_1m": ("LRURec", 0.3264, 0.1930),
}


def get_config(data: str = "beauty") -> ConfigDict:
    if data not in (*_PUBLISHED, "globo"):
        raise ValueError(f"After the colon comes one of {', '.join(_PUBLISHED)} and globo, not {data!r}.")
    experiment = default_experiment()
    if data == "globo":
        experiment.update(title="The next article on Globo", data="globo")
        experiment.variants = {"ids only": {}}
        experiment.note = "The log has an eighth of Globo's users, and is split by time."
        return experiment
    ids_only = {"data.exclude": "attributes"}
    experiment.published_by, hits, gain = _PUBLISHED[data]
    experiment.published = {"ids only": {"next": {"hr@10": hits, "ndcg@10": gain}}}
    if data == "movielens_1m":
        experiment.title, experiment.data = "The next item on MovieLens-1M", "movielens_1m_next"
        experiment.variants = {"ids only": {}}
        return experiment
    experiment.title, experiment.data = f"The next item on Amazon {data.title()}", f"amazon_{data}"
    experiment.variants = {"ids only": ids_only, "with brand and categories": {}}
    if data == "beauty":
        experiment.variants["ids only, no counts"] = ids_only | {"model.aggregates": False}
    experiment.note = (
        "Nearly half of consecutive reviews had one timestamp and are ordered by item, which helps every model."
    )
    return experiment
