#!/usr/bin/env bash
# Installs the latest commit from a wheel and from a git URL, and follows the README's four ways to start outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
export HETERO_MMOE_CACHE=$folder/cache

sed -n '/^## Four ways/,/^## Limits/p' "$checkout/README.md" | sed -n '/^```sh/,/^```$/p' |
    sed '/^```/d; /^source /d; s/^python run.py/hetero-mmoe/; s/ train / train --config.train.steps=20 /' |
    sed 's/ simulate / simulate --config.simulator.users=300 /' >readme.sh

"$checkout/.venv/bin/pip" wheel --quiet --no-deps "git+file://$checkout"
for source in "$folder"/*.whl "git+file://$checkout"; do
    cd "$(mktemp -d -p "$folder")"
    "$checkout/.venv/bin/python" -m venv venv
    venv/bin/pip install --quiet "$source"
    PATH=$PWD/venv/bin:$PATH bash -e "$folder/readme.sh"
done
