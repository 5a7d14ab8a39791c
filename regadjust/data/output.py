"""Files are written whole or not at all."""

import os
import uuid
from pathlib import Path

from regadjust.errors import RegadjustError


def write_text(path: str | os.PathLike[str], text: str) -> None:
    target = Path(path).expanduser().resolve()
    draft = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(target)
    except OSError as error:
        raise RegadjustError(
            f"{str(path)!r} cannot be written: {error.strerror}. Choose another path."
        ) from error
    finally:
        if draft.exists():
            draft.unlink()
