from thinkrl.training.commands.generate import *  # noqa
