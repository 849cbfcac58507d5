"""timm's networks, with one clear message where a name or a download fails."""

from typing import Any

from .errors import UserError


def timm_model(name: str, pretrained: bool, size: int | None = None, **options: Any) -> Any:
    """`size` is the images' side, which a transformer must know."""
    import timm

    try:
        if size and getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
            options["img_size"] = size
        return timm.create_model(name, pretrained, **options)
    except Exception as error:  # timm and the hub's client raise many kinds
        raise cannot_get(f"timm/{name}", error) from None


def cannot_get(name: str, error: Exception) -> UserError:
    return UserError(
        f"Cannot get {name} ({type(error).__name__}: {' '.join(str(error).split())[:150]}). "
        "Check the name and the network connection, or give a file of weights instead."
    )
