"""`thinkrl list`."""

import inspect

from thinkrl import registry as registries
from thinkrl.config.files import shipped_configs
from thinkrl.scripts.shared import show
from thinkrl.utils.errors import InputError


def command() -> None:
    """Show all that a config can name, and the shipped configs."""
    for registry in (getattr(registries, name) for name in registries.__all__ if name.isupper()):
        show(registry.plural.replace("_", " ").capitalize())
        for name in registry:
            try:
                summary = (inspect.getdoc(registry[name]) or "").partition("\n")[0]
            except InputError as error:
                summary = f"Unavailable. {error}"
            show(f"  {name:<24}{summary}")
    show("Configs, for `thinkrl init`")
    for name, path in shipped_configs().items():
        title = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        show(f"  {name:<24}{title}")
