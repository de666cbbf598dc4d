"""No module imports itself through others, even inside a function or under TYPE_CHECKING.

`lint-imports` checks the cycles among a package's parts, but not those through the package's own `__init__.py`.
"""

import grimp


def test_no_import_cycles():
    graph = grimp.build_graph("mlx_vlmtrain", cache_dir=None)
    imports = [(module, other) for module in graph.modules for other in graph.find_modules_directly_imported_by(module)]
    assert imports
    assert [chain for module, other in imports if (chain := graph.find_shortest_chain(other, module))] == []
