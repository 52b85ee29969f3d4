import sys  # noqa

from thinkrl.training.commands import label_steps

sys.modules[__name__] = label_steps
