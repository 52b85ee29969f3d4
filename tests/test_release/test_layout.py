"""What import-linter's layers leave open: a cycle inside a package."""

from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_in_a_cycle():
    graph = grimp.build_graph("thinkrl", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "thinkrl.api" in TopologicalSorter(imports).static_order()
