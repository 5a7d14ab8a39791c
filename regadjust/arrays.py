"""The array type that signatures use."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
