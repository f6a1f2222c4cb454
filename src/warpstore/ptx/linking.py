"""Linking of separately compiled modules, and extraction of one kernel with its dependencies."""

import re
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

from warpstore.ptx import symbols, tree
from warpstore.ptx.targets import find as find_target

_HEADERS = ("version", "target", "address_size")
_LABEL = re.compile(r"^\s*([\w$]+):", re.M)
_CALL_TARGETS = "__ws_pointed_to"

Symbol = tree.Variable | tree.Function


def link(modules: Sequence[tree.Module]) -> tree.Module:
    """Link modules into one. Line information is kept, and other debug data is dropped."""
    used_names = {each.name for module in modules for each in _symbols(module) if each.linkage}
    files: dict[str, tree.File] = {}
    items: list[tree.Item] = []
    for number, module in enumerate(modules):
        own = {each.name for each in _symbols(module) if not each.linkage} | _labels(module)
        names = {name: f"{name}$file{number}" for name in own & used_names}
        used_names |= own
        indices = {
            index: files.setdefault(path, tree.File(len(files) + 1, path)).index
            for index, path in module.files.items()
        }
        items += _Renamer(names, indices).items(module)

    chosen: dict[str, Symbol] = {}
    for each in sorted((each for each in items if isinstance(each, Symbol)), key=_precedence):
        chosen.setdefault(each.name, each)
    functions = [each for each in chosen.values() if isinstance(each, tree.Function)]
    directives = [each for each in items if isinstance(each, tree.Directive)]
    strings = "\n".join(each.text for each in items if isinstance(each, tree.Section))
    return tree.Module(
        (
            *(_newest(directives, name) for name in _HEADERS),
            *(replace(each, body=None) for each in functions if each.kind == "func"),
            *(each for each in chosen.values() if isinstance(each, tree.Variable)),
            *(each for each in functions if each.body),
            *(each for each in directives if each.name not in _HEADERS),
            *files.values(),
            *([tree.Section(".debug_str", strings)] if strings else []),
        )
    )


class Slicer:
    """Extracts single kernels from a module, so that each is translated and checked separately."""

    def __init__(self, module: tree.Module) -> None:
        self._module = module
        self._symbols = {each.name: each for each in _symbols(module)} | module.definitions
        self._address_taken = symbols.address_taken(module)

    def slice(self, entry: str) -> tree.Module:
        """Return a module with only the entry and the symbols that it can reach."""
        directives = (each for each in self._module.items if isinstance(each, tree.Directive))
        aliases = [each for each in directives if each.name == "alias"]
        kept = self._reachable([entry, *(name for each in aliases for name in each.arguments)])
        added = []
        if self._address_taken and any(
            self._calls_indirectly(self._symbols[name]) for name in kept
        ):
            # Another kernel may have taken a function's address, so list every possible target of
            # an indirect call in the slice.
            kept = self._reachable([*kept, *self._address_taken])
            targets = tuple(map(tree.Reference, self._address_taken))
            shape = (len(targets),)
            added = [
                tree.Variable("global", "u64", _CALL_TARGETS, shape=shape, initializer=targets)
            ]
        items = (e for e in self._module.items if not isinstance(e, Symbol) or e.name in kept)
        return tree.Module((*items, *added))

    def _reachable(self, roots: list[str]) -> set[str]:
        found: set[str] = set()
        while roots:
            if (name := roots.pop()) in self._symbols and name not in found:
                found.add(name)
                roots += set(symbols.mentioned(self._symbols[name]))
        return found

    @staticmethod
    def _calls_indirectly(item: Symbol) -> bool:
        body = item.body if isinstance(item, tree.Function) else None
        statements = tree.walk(body) if body else ()
        return any(isinstance(each, tree.Prototype | tree.Targets) for each in statements)


class _Renamer:
    """Renames a module's colliding symbols and renumbers its source files."""

    def __init__(self, names: dict[str, str], files: dict[int, int]) -> None:
        self._names, self._files = names, files
        self._changes_code = bool(names) or any(old != new for old, new in files.items())

    def items(self, module: tree.Module) -> Iterator[tree.Item]:
        for item in module.items:
            match item:
                case tree.Variable(name=name, initializer=value):
                    value = value and self._initializer(value)
                    yield replace(item, name=self._name(name), initializer=value)
                case tree.Function(name=name):
                    if self._changes_code:
                        item = symbols.rewrite_body(item, self._statement)
                    yield replace(item, name=self._name(name))
                case tree.Section(".debug_str", text):
                    text = _LABEL.sub(lambda label: f"{self._name(label[1])}:", text)
                    yield replace(item, text=text)
                case tree.Directive(name, arguments):
                    kept = (self._name(each) for each in arguments if each != "debug")
                    yield tree.Directive(name, tuple(kept))

    def _name(self, name: str) -> str:
        return self._names.get(name, name)

    def _statement(self, statement: tree.Statement, shadowed: Set[str]) -> tree.Statement:
        def rename(name: tree.Name) -> tree.Name:
            changes = name.name in self._names and name.name not in shadowed
            return replace(name, name=self._name(name.name)) if changes else name

        match statement:
            case tree.Instruction(operands=operands):
                return replace(statement, operands=symbols.map_operands(operands, rename))
            case tree.Targets(kind="calltargets", targets=targets):
                return replace(statement, targets=tuple(map(self._name, targets)))
            case tree.Location():
                return self._location(statement)
        return statement

    def _location(self, location: tree.Location) -> tree.Location:
        function, caller = location.function_name, location.inlined_at
        return replace(
            location,
            file=self._files.get(location.file, 0),
            function_name=function and replace(function, name=self._name(function.name)),
            inlined_at=caller and self._location(caller),
        )

    def _initializer(self, value: tree.Initializer) -> tree.Initializer:
        if isinstance(value, tuple):
            return tuple(map(self._initializer, value))
        if isinstance(value, tree.Reference):
            return replace(value, name=self._name(value.name))
        return value


def _symbols(module: tree.Module) -> list[Symbol]:
    return [each for each in module.items if isinstance(each, Symbol)]


def _labels(module: tree.Module) -> set[str]:
    sections = (each for each in module.items if isinstance(each, tree.Section))
    return {
        name for each in sections if each.name == ".debug_str" for name in _LABEL.findall(each.text)
    }


def _precedence(symbol: Symbol) -> tuple[bool, bool]:
    """Return a sort key that puts definitions before declarations, and strong ones before weak."""
    has_no_body = isinstance(symbol, tree.Function) and symbol.body is None
    return has_no_body or symbol.linkage == "extern", symbol.linkage in ("weak", "common")


def _newest(directives: list[tree.Directive], name: str) -> tree.Directive:
    def rank(directive: tree.Directive) -> tuple[int, ...]:
        if target := find_target(directive.arguments[0]):
            return target.rank
        return tuple(map(int, re.findall(r"\d+", directive.arguments[0])))

    return max((each for each in directives if each.name == name), key=rank)
