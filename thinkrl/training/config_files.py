from thinkrl.training.config.files import *  # noqa
