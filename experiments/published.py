"""The model as Uber described it, without what we added. docs/model.md lists the additions.

python run.py train --config.preset=published --workdir=runs/published
"""


def get_config() -> dict[str, str]:
    return {"preset": "published"}
