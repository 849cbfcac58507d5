"""`vision_recipes.common` is `common` itself. A second copy would have a second `UserError`."""

import importlib
import pkgutil
import sys

import common

for _module in pkgutil.walk_packages(common.__path__, "common."):
    sys.modules[f"{__package__}.{_module.name}"] = importlib.import_module(_module.name)
sys.modules[__name__] = common
