"""The PTX parser. It checks only syntax: names and opcodes are validated by later stages."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from warpstore.ptx import operands, tree
from warpstore.ptx.tokens import Tokens, malformed

_LINKAGES = {".visible", ".extern", ".weak", ".common"}
_SPACES = {".reg", ".param", ".local", ".shared", ".const", ".global", ".tex"}
_VECTORS = {".v2": 2, ".v4": 4, ".v8": 8}
_HEADERS = {".version", ".target", ".address_size"}
_TERMINATED = {".pragma", ".alias"}
_NOT_FUNCTION_DIRECTIVES = {".entry", ".func", ".file", *_LINKAGES, *_SPACES}


@functools.lru_cache(maxsize=4)  # loading and checking a kernel parse the same text
def parse(text: str) -> tree.Module:
    """Parse a module. Raise CompileError, with the line number, if the text is not valid PTX."""
    return _Parser(text).module()


class _Parser:
    def __init__(self, text: str) -> None:
        self.tokens = Tokens(text)
        self.location: tree.Location | None = None
        # `inlined_at` gives only a position, which refers to the latest `.loc` at that position.
        self.latest: dict[tuple[int, int, int], tree.Location] = {}
        self.last_line: tuple[int, int, int] | None = None

    def module(self) -> tree.Module:
        if self.tokens.text != ".version":
            self.tokens.expected("'.version'")
        items: list[tree.Item] = []
        while self.tokens.kind != "end":
            items.extend(self.items())
        return tree.Module(tuple(items))

    def items(self) -> Iterator[tree.Item]:
        tokens = self.tokens
        if tokens.kind == "section":
            heading, _, text = tokens.advance().partition("{")
            yield tree.Section(heading.split()[1], text[:-1].strip())
        elif tokens.accept(".file"):
            index, path = tokens.integer(), tokens.take("string", "a path")[1:-1]
            details = tokens.separated(tokens.integer) if tokens.accept(",") else ()
            yield tree.File(index, path, details)
        elif tokens.text in _HEADERS or tokens.text in _TERMINATED:
            yield self.directive()
        else:
            linkage = tokens.advance()[1:] if tokens.text in _LINKAGES else None
            if tokens.text in (".entry", ".func"):
                yield self.function(linkage)
            else:
                yield from self.variables(linkage)

    def directive(self) -> tree.Directive:
        tokens = self.tokens
        name = tokens.advance()
        has_arguments = (
            name in _HEADERS or name in _TERMINATED or tokens.kind in ("integer", "string")
        )
        arguments = tokens.separated(self.argument) if has_arguments else ()
        if name in _TERMINATED:
            tokens.expect(";")
        return tree.Directive(name[1:], arguments)

    def argument(self) -> str:
        if self.tokens.kind not in ("word", "integer", "float", "string"):
            self.tokens.expected("an argument")
        return self.tokens.advance()

    def function(self, linkage: str | None) -> tree.Function:
        tokens = self.tokens
        line, kind = tokens.line, tokens.advance()[1:]
        self.location = None
        results, name, parameters = self.parameters(), tokens.name(), self.parameters()
        directives = self.function_directives()
        body = self.scope() if tokens.text == "{" else None
        if not body and not tokens.accept(";") and linkage != "extern":
            tokens.expected("'{' or ';'")
        return tree.Function(kind, name, results, parameters, directives, body, linkage, line)

    def function_directives(self) -> tuple[tree.Directive, ...]:
        directives = []
        while self.tokens.kind == "directive" and self.tokens.text not in _NOT_FUNCTION_DIRECTIVES:
            directives.append(self.directive())
        return tuple(directives)

    def parameters(self) -> tuple[tree.Variable, ...]:
        if self.tokens.text != "(":
            return ()
        return self.tokens.enclosed("(", lambda: self.declarator(self.specifiers(None)), ")")

    def variables(self, linkage: str | None) -> tuple[tree.Variable, ...]:
        template = self.specifiers(linkage)
        variables = self.tokens.separated(lambda: self.declarator(template))
        self.tokens.expect(";")
        return variables

    def specifiers(self, linkage: str | None) -> tree.Variable:
        """Parse a declaration up to its first name, and return a template for its variables."""
        tokens = self.tokens
        if tokens.text not in _SPACES:
            tokens.expected("a declaration")
        line, space = tokens.line, tokens.advance()[1:]
        type_name, vector, align = None, 1, None
        attributes: list[str] = []
        while tokens.kind == "directive":
            word = tokens.advance()
            if word == ".align" and ".ptr" in attributes:
                attributes.append(f".align {self.alignment()}")
            elif word == ".align":
                align = self.alignment()
            elif word == ".attribute":
                attributes.append(f".attribute({', '.join(tokens.enclosed('(', self.flag, ')'))})")
            elif word in _VECTORS:
                vector = _VECTORS[word]
            elif word[1:] in tree.TYPE_BITS:
                type_name = word[1:]
            elif word == ".ptr" or word in _SPACES:
                attributes.append(word)
            else:
                raise malformed(line, f"{word} is not a type")
        if type_name is None:
            tokens.expected("a type")
        return tree.Variable(
            space, type_name, "", None, vector, (), align, linkage, " ".join(attributes), None, line
        )

    def flag(self) -> str:
        return self.tokens.take("directive", "an attribute")

    def alignment(self) -> int:
        line, value = self.tokens.line, self.tokens.integer()
        if value.bit_count() != 1:
            raise malformed(line, f"the alignment {value} is not a power of two")
        return value

    def declarator(self, template: tree.Variable) -> tree.Variable:
        tokens = self.tokens
        name, count = tokens.name(), None
        if tokens.accept("<"):
            count = tokens.integer()
            tokens.expect(">")
        shape = []
        while tokens.accept("["):
            shape.append(None if tokens.text == "]" else tokens.integer())
            tokens.expect("]")
        value = operands.initializer(tokens) if tokens.accept("=") else None
        return replace(template, name=name, count=count, shape=tuple(shape), initializer=value)

    def scope(self) -> tree.Scope:
        tokens = self.tokens
        statements: list[tree.Statement] = []
        tokens.expect("{")
        with tokens.nested():
            while not tokens.accept("}"):
                if tokens.text in _SPACES:
                    statements.extend(self.variables(None))
                elif not tokens.accept(";"):
                    statements.append(self.statement())
        return tree.Scope(tuple(statements))

    def statement(self) -> tree.Statement:
        tokens = self.tokens
        if tokens.text == "{":
            return self.scope()
        if tokens.text == ".pragma":
            return self.directive()
        if tokens.accept(".loc"):
            self.location = self.loc()
            return self.location
        line = tokens.line
        guard = operands.name(tokens) if tokens.accept("@") else None
        word = tokens.take("word", "an instruction")
        if not guard and tokens.accept(":"):
            return self.labelled(word, line)
        while tokens.kind == "directive":
            word += tokens.advance()
        opcode, *modifiers = word.split(".")
        operand = operands.call_operand if opcode == "call" else operands.operand
        parsed = () if tokens.text == ";" else tokens.separated(lambda: operand(tokens))
        tokens.expect(";")
        return tree.Instruction(opcode, tuple(modifiers), parsed, guard, line, self.location)

    def labelled(self, name: str, line: int) -> tree.Statement:
        tokens = self.tokens
        statement: tree.Statement
        if tokens.text in (".branchtargets", ".calltargets"):
            statement = tree.Targets(name, tokens.advance()[1:], tokens.separated(tokens.name))
        elif tokens.accept(".callprototype"):
            results = self.parameters()
            tokens.expect("_")
            statement = tree.Prototype(name, results, self.parameters(), self.function_directives())
        else:
            return tree.Label(name, line)
        tokens.expect(";")
        return statement

    def loc(self) -> tree.Location:
        tokens = self.tokens
        position = self.position()
        function_name = inlined_at = None
        if tokens.accept(","):
            tokens.expect("function_name")
            function_name = operands.name(tokens)
            tokens.expect(",")
            tokens.expect("inlined_at")
            caller = self.position()
            inlined_at = self.latest.get(caller) or tree.Location(*caller)
        elif self.location and not self.location.line and position == self.last_line:
            # When a line resumes after code that has no line, the compiler omits `inlined_at`.
            return self.latest[position]
        if position[1]:
            self.last_line = position
        self.latest[position] = tree.Location(*position, function_name, inlined_at)
        return self.latest[position]

    def position(self) -> tuple[int, int, int]:
        return self.tokens.integer(), self.tokens.integer(), self.tokens.integer()
