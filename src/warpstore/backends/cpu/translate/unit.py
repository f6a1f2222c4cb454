"""The state that the functions of one kernel share: symbols, sites and the work list."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from llvmlite import ir

from warpstore.backends.cpu.program import ENTRY_SYMBOL, HINTS_SYMBOL, Site
from warpstore.backends.cpu.runtime import exports, lowering
from warpstore.backends.cpu.runtime.records import Record
from warpstore.backends.cpu.runtime.state import WINDOW_SHIFT, Space
from warpstore.backends.cpu.translate.layout import SPACES, Layout, Symbol
from warpstore.compiler.cuda_cpp import GENERATED
from warpstore.ptx import initializers, tree
from warpstore.ptx.paths import unescape
from warpstore.ptx.printer import render_instruction
from warpstore.ptx.tokens import malformed

I1, I8, I32, I64 = (ir.IntType(width) for width in (1, 8, 32, 64))
POINTER = ir.PointerType()

# Its offset is known only after every static variable has been placed.
DYNAMIC_SHARED = Symbol(Space.SHARED, -1)


class Unsupported(Exception):
    """An instruction that may be valid PTX, but that this device cannot run.

    Its argument, if any, says what is lacking.
    """


class Unit:
    def __init__(self, source: tree.Module) -> None:
        self.module = ir.Module()
        directives = (each for each in source.items if isinstance(each, tree.Directive))
        self.target = next((each.arguments[0] for each in directives if each.name == "target"), "")
        self.layout = Layout(self.symbol)
        self.extensions: set[str] = set()
        self.definitions = source.definitions
        self.sites = [Site("", 0, [])]
        self.hint_count = 0
        self.hints = ir.GlobalVariable(self.module, I64, HINTS_SYMBOL)
        self.dynamic_shared = ir.GlobalVariable(self.module, I64, "dynamic_shared")
        self.untranslated: list[tree.Function] = []
        self.callees: dict[str, set[str]] = {}
        self._files = {index: unescape(path) for index, path in source.files.items()}
        self._declared = {
            item.name: item
            for item in source.items
            if isinstance(item, tree.Variable | tree.Function)
        }
        self._symbols: dict[str, Symbol] = {}
        self._tables: dict[tuple[str, ...], ir.Value] = {}
        self._helpers: dict[Hashable, ir.Value] = {}
        self._functions: dict[str, ir.Function] = {}
        self._numbers = {name: number for number, name in enumerate(self.definitions, 1)}
        for item in source.items:
            if isinstance(item, tree.Directive) and item.name == "alias":
                alias, original = item.arguments[0], item.arguments[-1]
                if original in self.definitions:
                    self.definitions[alias] = self.definitions[original]
                    self._numbers[alias] = self._numbers[original]

    @functools.cached_property
    def address_taken(self) -> set[str]:
        """The functions whose address is taken, which an indirect call can reach."""
        mentioned: set[str] = set()
        variables = [item for item in self._declared.values() if isinstance(item, tree.Variable)]
        for function in self.definitions.values():
            for each in tree.walk(function.body or tree.Scope(())):
                if isinstance(each, tree.Variable):
                    variables.append(each)
                elif isinstance(each, tree.Instruction) and each.opcode != "call":
                    mentioned.update(tree.names(each.operands))
        for variable in variables:
            mentioned.update(initializers.references(variable.initializer))
        return {self.definitions[name].name for name in mentioned if name in self.definitions}

    @functools.cached_property
    def reserved_shared(self) -> Symbol:
        return self.place(
            tree.Variable("shared", "b8", "the reserved shared memory", shape=(1024,))
        )

    def code_address(self, name: str) -> int:
        return (Space.CODE << WINDOW_SHIFT) + self._numbers[name]

    def declares(self, name: str) -> bool:
        return name in self._declared

    def symbol(self, name: str, line: int) -> Symbol:
        """Return a module's symbol. Variables are placed on first use, so unused ones are free."""
        if name not in self._symbols:
            if name not in self._declared:
                raise malformed(line, f"{name} is not declared")
            item = self._declared[name]
            if isinstance(item, tree.Function):
                return Symbol(Space.CODE, self._numbers.get(name, 0))
            self._symbols[name] = self.place(item)
        return self._symbols[name]

    def place(self, variable: tree.Variable) -> Symbol:
        if variable.space == "shared" and (variable.linkage == "extern" or None in variable.shape):
            return DYNAMIC_SHARED
        if variable.linkage == "extern":
            raise malformed(variable.line, f"{variable.name} is declared but never defined")
        if variable.space not in SPACES:
            raise malformed(variable.line, f"a .{variable.space} variable belongs in a function")
        return self.layout.place(variable, SPACES[variable.space])

    def function(self, source: tree.Function) -> ir.Function:
        if source.name not in self._functions:
            is_entry = source.kind == "entry"
            count = 0 if is_entry else len(source.results) + len(source.parameters)
            signature = ir.FunctionType(ir.VoidType(), [I64, *[POINTER] * count])
            name = ENTRY_SYMBOL if is_entry else f"function{len(self._functions)}"
            function = self._functions[source.name] = ir.Function(self.module, signature, name)
            function.linkage = "" if is_entry else "internal"
            # With a frame pointer, `preserve_none` preserves no register that could hide state from
            # the livelock detector. llvmlite's own `add` takes no string attributes.
            set.update(function.attributes, ["nounwind", '"frame-pointer"="all"'])
            self.untranslated.append(source)
        return self._functions[source.name]

    def service(self, service: Callable[..., Any]) -> ir.Function:
        name = lowering.symbol(service)
        if name not in self.module.globals:
            self.extensions.update(exports.extensions_with(service))
            signature = ir.FunctionType(I64, [I64] * service.__code__.co_argcount)
            ir.Function(self.module, signature, name).attributes.add("nounwind")
        return self.module.globals[name]

    def table(self, words: Sequence[ir.Value | int]) -> ir.Value:
        """Return the address of a constant array of words."""
        values = [I64(int(each)) if isinstance(each, int) else each for each in words]
        if (key := tuple(each.get_reference() for each in values)) not in self._tables:
            kind = ir.ArrayType(I64, len(values))
            table = ir.GlobalVariable(self.module, kind, f"table{len(self._tables)}")
            table.initializer, table.global_constant, table.linkage = kind(values), True, "internal"
            self._tables[key] = table.ptrtoint(I64)
        return self._tables[key]

    def record(self, kind: type[Record], **fields: ir.Value | int) -> ir.Value:
        """Return the address of a constant record. A field that is not given is zero."""
        assert fields.keys() <= set(kind.field_names)
        return self.table([fields.get(name, 0) for name in kind.field_names])

    def helper(self, key: Hashable, body: Callable[..., ir.Value]) -> ir.Value:
        """Return the address of a function for `call3`. `body` takes a builder and three words."""
        if key not in self._helpers:
            signature = ir.FunctionType(I64, [I64] * 3)
            function = ir.Function(self.module, signature, f"helper{len(self._helpers)}")
            function.linkage = "internal"
            function.attributes.add("nounwind")
            builder = ir.IRBuilder(function.append_basic_block())
            builder.ret(builder.zext(body(builder, *function.args), I64))
            self._helpers[key] = function.ptrtoint(I64)
        return self._helpers[key]

    def service_wrapper(self, service: Callable[..., Any], convention: str) -> ir.Function:
        """Return a wrapper that calls the service and has the given calling convention."""
        if service.__name__ not in self.module.globals:
            inner = self.service(service)
            outer = ir.Function(self.module, inner.ftype, service.__name__)
            outer.linkage, outer.calling_convention = "internal", convention
            outer.attributes.add("noinline")
            outer.attributes.add("nounwind")
            builder = ir.IRBuilder(outer.append_basic_block())
            builder.ret(builder.call(inner, outer.args))
        return self.module.globals[service.__name__]

    def site(self, instruction: tree.Instruction, chain: list[tree.Location], note: str) -> int:
        """Add an instruction to the table of sites, and return its index."""
        places = [(self._files.get(at.file, "?"), at.line) for at in chain]
        source = [f"{file}:{line}" for file, line in places if file != GENERATED]
        text = render_instruction(instruction)
        self.sites.append(Site(text, instruction.line, source, note))
        return len(self.sites) - 1
