# A kernel is not Python, and its launch takes options that its signature lacks.
from typing import Any

def __getattr__(name: str) -> Any: ...
