"""`vision_recipes` after `pip install -e`: the clone's own files, so that an edit takes effect.

No build rewrites their imports, so they find `common` under that name, after all other packages.
"""

import importlib.util
import sys
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]
__path__.append(str(_ROOT))
sys.path.append(str(_ROOT))

_found = getattr(importlib.util.find_spec("common"), "origin", None)
if not _found or Path(_found).resolve().parent != _ROOT / "common":
    raise ImportError(
        f"{_found} hides the `common` of {_ROOT}, which is installed as editable. "
        "Rename that module, or install vision-recipes without -e."
    )

from .tools.package import UserError, load

__all__ = ["UserError", "load"]
