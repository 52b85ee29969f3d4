"""The environments that `rollout.environment` can name."""

from thinkrl.registry.base import Registry

ENVIRONMENT_REGISTRY = Registry(
    "environment",
    {
        "calculator": "thinkrl.environments.tools:CalculatorEnvironment",
        "openenv": "thinkrl.environments.openenv:OpenEnvEnvironment",
        "python": "thinkrl.environments.tools:PythonEnvironment",
        "tools": "thinkrl.environments.tools:ToolEnvironment",
    },
)
