"""The engine that suits a table."""

import os
from typing import Any

from regadjust.data.files import read_table
from regadjust.data.tables import as_table
from regadjust.engines.base import Engine
from regadjust.engines.memory import MemoryEngine


def engine_for(data: Any) -> Engine:
    return MemoryEngine(as_table(read_table(data) if isinstance(data, str | os.PathLike) else data))
