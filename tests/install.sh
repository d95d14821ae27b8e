#!/usr/bin/env bash
# Installs the latest commit from a wheel and from a git URL, and runs `train` and `select` outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
export HETERO_MMOE_CACHE=$folder/cache

"$checkout/.venv/bin/pip" wheel --quiet --no-deps "git+file://$checkout"
for source in "$folder"/*.whl "git+file://$checkout"; do
    cd "$(mktemp -d -p "$folder")"
    "$checkout/.venv/bin/python" -m venv venv
    venv/bin/pip install --quiet "$source"
    venv/bin/hetero-mmoe simulate --output=log --config.simulator.users=300
    venv/bin/hetero-mmoe train --data=log/dataset.yaml --workdir=run --config.train.steps=20
    venv/bin/hetero-mmoe select --input=log/impressions.csv --target=clicked --k=2 --output=picks.json
done
