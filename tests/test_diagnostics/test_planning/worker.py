"""Plans many configs in one process, as starting one takes longer than a tiny plan."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

import thinkrl
from thinkrl.diagnostics.planning import api
from thinkrl.diagnostics.planning.worker import answer

if __name__ == "__main__":
    api._simulate = lambda request: [asdict(u) for u in answer(json.loads(json.dumps(request)))]
    path, plans = Path(sys.argv[1]), {}
    for name, (config, options) in json.loads(path.read_text()).items():
        try:
            plans[name] = asdict(thinkrl.plan(config, **options))
        except thinkrl.InputError as error:
            plans[name] = str(error)
    path.write_text(json.dumps(plans))
