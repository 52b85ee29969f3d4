"""From YAML, a dict and overrides to a validated `Config`."""


def __getattr__(name):  # noqa
    if name in ("Config", "RolloutConfig", "TrainConfig"):
        return getattr(__import__("importlib").import_module(f"{__name__}.schema"), name)
    raise AttributeError(name)
