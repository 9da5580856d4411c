"""Where the benchmark finds the repository and the libraries that it compares tierce with."""

import os
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
PEERS = Path(os.environ.get("PEERS", Path.home() / ".cache/tierce-peers")).absolute()
PYTHON = PEERS / "torch/bin/python"
