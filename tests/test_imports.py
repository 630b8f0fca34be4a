from graphlib import TopologicalSorter

import grimp


def test_no_module_is_part_of_an_import_cycle():
    """Imports inside functions count too. `make lint` checks the layers between packages."""
    packages = "callbacks", "datamodules", "encoders", "numerics", "ventralis"
    graph = grimp.build_graph(*packages, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # Raises CycleError
    assert order.index("encoders.model") < order.index("ventralis.api")
