"""The commands, in the order of `thinkrl --help`, and the module whose `command` runs each."""

COMMANDS = {
    "train": "thinkrl.scripts.train",
    "serve": "thinkrl.scripts.serve",
    "generate": "thinkrl.scripts.generate",
    "export": "thinkrl.scripts.export",
    "check": "thinkrl.scripts.check",
    "plan": "thinkrl.scripts.plan",
    "report": "thinkrl.scripts.report",
    "eval": "thinkrl.scripts.evaluate",
    "score": "thinkrl.scripts.score",
    "reason": "thinkrl.scripts.reason",
    "label-steps": "thinkrl.scripts.label_steps",
    "rubrics": "thinkrl.scripts.rubrics",
    "pairs": "thinkrl.scripts.pairs",
    "list": "thinkrl.scripts.list_components",
    "init": "thinkrl.scripts.init",
}
