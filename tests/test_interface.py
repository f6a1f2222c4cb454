"""What is public can never be taken back, so changing this list is a decision."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import warpstore as ws
from warpstore.arrays.stats import PathStats, Stats
from warpstore.checker.findings import Access, Finding, Frame

PACKAGE = Path(ws.__file__).parent

PUBLIC = """
Array.add_at(indices, rows, *, stream=None)
Array.close()
Array.dtype
Array.flush()
Array.nbytes
Array.ndim
Array.prefetch(indices, *, stream=None)
Array.shape
Array.size
Array.stats(*, reset=False)
Array.take(indices, *, out=None, stream=None)
Array.view(*, stream=None)
Buffer.device
Buffer.dtype
Buffer.nbytes
Buffer.numpy()
Buffer.shape
Cache(size, *, page_size=4096, io='auto', device=None)
Cache.capacity
Cache.close()
Cache.concatenate(arrays)
Cache.create(path, shape, dtype, *, layout=None, overwrite=False)
Cache.flush()
Cache.open(path, *, mode='r', dtype=None, offset=0, shape=None, name=None)
Cache.stats(*, reset=False)
CapacityError < Error
CompileError < Error
CorruptionError < Error
Device.asarray(data)
Device.compile(source, name, *, include_dirs=(), defines=None, options=())
Device.empty(shape, dtype)
Device.load_ptx(text, name)
Device.name
Device.synchronize()
Device.zeros(shape, dtype)
DeviceError < Error
Error < Exception
FormatError < Error
Kernel.launch(grid, block, *args, shared=0, stream=None, cooperative=False)
KernelError < Error
Log.capacity
Log.clear()
Log.close()
Log.commit()
Log.create(path, *, partitions, capacity=4096, kind='thread', durability='always', \
overwrite=False, device=None)
Log.open(path, *, device=None)
Log.partitions
Log.read(partition, dtype='uint8')
Log.sizes()
Log.view(*, stream=None)
Op.ERASE = 1
Op.FIND = 2
Op.INSERT = 0
RaceError < Error
SkipList(*, key='uint64', value='uint64', capacity=0, device=None)
SkipList.apply(ops, keys, values=None, *, stream=None)
SkipList.assign(keys, values, *, stream=None)
SkipList.capacity
SkipList.contains(keys, *, stream=None)
SkipList.erase(keys, *, stream=None)
SkipList.find(keys, *, stream=None)
SkipList.insert(keys, values=None, *, stream=None)
SkipList.load(path, *, device=None)
SkipList.lower_bound(keys, *, stream=None)
SkipList.range(lo=None, hi=None, *, limit=None, stream=None)
SkipList.reserve(capacity)
SkipList.save(path)
SkipList.view(*, stream=None)
StorageError < Error, OSError
Store.add_at(keys, rows, *, stream=None)
Store.batch(*, tag=None)
Store.close()
Store.commit(*, tag=None)
Store.compact()
Store.create(path, *, dtype, shape=(), cache='1GiB', staging='256MiB', overwrite=False, device=None)
Store.dtype
Store.erase(keys, *, stream=None)
Store.get(keys, *, out=None, stream=None)
Store.open(path, *, mode='r+', cache='1GiB', staging='256MiB', device=None)
Store.put(keys, rows, *, stream=None)
Store.range(lo=None, hi=None, *, chunk=None, stream=None)
Store.shape
Store.tag
Store.view(*, stream=None)
check(*, strict=False, raises=True, kernels=None, suppress=(), stop_at_first=False, granularity=1, \
locks=True, warps=True, memory=None, timeout=None)
device(name=None, *, seed=None)
include_dir()
jit(function, /)
"""

GRAPH = """
Graph.close()
Graph.num_edges
Graph.num_vertices
Graph.undirected
Result.count(value, /)
Result.index(value, start=0, stop=9223372036854775807, /)
Result.values
Result.vertices
bfs(graph, *, source=None, cache=None, device=None)
cc(graph, *, cache=None, device=None)
convert(graph, folder, *, columns=None, header=False, directed=False, undirected=False, \
weights='auto')
load(graph, *, columns=None, header=False, directed=False, undirected=False, weights='auto')
pagerank(graph, *, damping=0.85, tolerance=1e-09, cache=None, device=None)
sssp(graph, *, source=None, cache=None, device=None)
"""

INTEROP = """
FeatureStore()
Loader(arrays, batch_size, *, window=None, stride=None, shuffle=True, seed=0, drop_last=False, \
rank=None, world_size=None)
Loader.epoch
Loader.load_state_dict(state)
Loader.set_epoch(epoch)
Loader.state_dict()
"""

REPORT = "complete findings gaps launches"
GIVEN = {
    Stats: "bytes_pinned bytes_read bytes_written bytes_zero_copy evictions hits misses paths",
    PathStats: "bytes_read bytes_written errors reads writes",
    Finding: "accesses advice buffer count fix kernel kind offset pid process seed severity space",
    Access: "block file frames line op source thread",
    Frame: "file line source",
}

# A package imports only from the rows below its own.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"__init__"},
    {"bench"},
    {"interop"},
    {"jit"},
    {"graph", "store"},
    {"arrays", "checker", "log", "skiplist"},
    {"primitives", "service"},
    {"runtime"},
    {"backends"},
    {"compiler"},
    {"ptx", "io"},
    {"native"},
    {"extension_types", "extras", "import_hook", "monkeypatch", "scratch"},
    {"errors", "lazy", "limits", "sizes"},
]


def spell(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def describe(name, thing):
    if not inspect.isclass(thing) or thing in (ws.Cache, ws.SkipList):
        yield name + spell(thing)
    if inspect.isclass(thing) and issubclass(thing, Exception):
        yield f"{name} < {', '.join(base.__name__ for base in thing.__bases__)}"
    elif thing is ws.Op:
        yield from (f"{name}.{each.name} = {each.value}" for each in thing)
    elif inspect.isclass(thing):
        for member, value in inspect.getmembers(thing):
            if not member.startswith("_"):
                yield f"{name}.{member}{spell(value) if callable(value) else ''}"


def test_the_public_python_names():
    found = [line for name in ws.__all__ for line in describe(name, getattr(ws, name))]
    assert sorted(found) == PUBLIC.strip().splitlines()


def test_the_public_graph_names():
    found = [line for name in ws.graph.__all__ for line in describe(name, getattr(ws.graph, name))]
    assert sorted(found) == GRAPH.strip().splitlines()


def test_the_public_interop_names():
    """Beyond those that FeatureStore has from PyG."""
    pytest.importorskip("torch_geometric")
    from warpstore import interop

    found = []
    for name in interop.__all__:
        kind = getattr(interop, name)
        inherited = set(describe(name, kind.__base__))
        found += [name + spell(kind), *(set(describe(name, kind)) - inherited)]
    assert sorted(found) == INTEROP.strip().splitlines()


def public_calls():
    for package in (ws, ws.graph, ws.interop):
        for name in package.__all__:
            thing = getattr(package, name)
            yield name, thing
            for member, value in vars(thing).items() if inspect.isclass(thing) else ():
                if not member.startswith("_") and thing not in (ws.Op, ws.graph.Result):
                    yield (
                        f"{name}.{member}",
                        value if isinstance(value, property) else getattr(thing, member),
                    )


def test_help_gives_the_parameters_and_the_result_of_every_public_call():
    pytest.importorskip("torch_geometric")
    for name, thing in public_calls():
        text = inspect.getdoc(thing)
        assert text, f"{name} has no docstring"
        if inspect.isroutine(thing) or thing in (ws.Cache, ws.SkipList, ws.interop.Loader):
            signature = inspect.signature(thing)
            text += inspect.getdoc(thing.__init__) if inspect.isclass(thing) else ""
            for parameter in set(signature.parameters) - {"self"}:
                assert re.search(rf"(?m)^ +(\w+, )*\*?{parameter}[:,]", text), (
                    f"{name}: {parameter}"
                )
            if signature.return_annotation not in (None, "None") and signature.parameters.keys() - {
                "self"
            }:
                assert "Returns:" in text, name


def test_a_public_package_lists_none_of_its_insides():
    for package, inner in {ws: ["graph", "interop"], ws.graph: [], ws.interop: []}.items():
        listed = [name for name in dir(package) if not name.startswith("__")]
        assert listed == sorted(package.__all__ + inner)


def test_the_public_names_of_a_report():
    with ws.check(raises=False) as report:
        assert [name for name in dir(report) if not name.startswith("_")] == REPORT.split()


def test_the_public_names_of_what_calls_give():
    for kind, names in GIVEN.items():
        found = {*dir(kind), *kind.__annotations__}
        assert sorted(name for name in found if not name.startswith("_")) == names.split()


def test_the_public_device_names():
    names = set()
    for header in (PACKAGE / "include").rglob("*.cuh"):
        text = re.sub(r"(?s)namespace detail \{.*?// namespace detail", "", header.read_text())
        names.update(re.findall(r"(?m)^(?:class|struct|enum|using|__device__) (\w+)", text))
    assert names == {"Array", "Cursor", "Log", "Pin", "SkipList", "Store", "Tlb"}


def test_packages_import_only_from_the_layers_below():
    row = {name: index for index, names in enumerate(LAYERS) for name in names}
    for source in PACKAGE.rglob("*.py"):
        own = source.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.ImportFrom):
                modules = [f"{node.module}.{each.name}" for each in node.names]
            else:
                modules = [each.name for each in node.names] if isinstance(node, ast.Import) else []
            for package, used, *_ in (f"{module}.__init__".split(".") for module in modules):
                if package == "warpstore":
                    assert used == own or row[used] > row[own], f"{source} imports {used}"
