"""The example files of docs/extending.md."""

import re

from tests.runs import ROOT

_BLOCKS = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/extending.md").read_text())
MINE = _BLOCKS[0]
IDEAS = "\n\n".join(block for block in _BLOCKS[1:] if "check_contract" not in block)
