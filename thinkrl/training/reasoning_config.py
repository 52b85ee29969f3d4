from thinkrl.training.commands.workshop import *  # noqa
