"""Direct calls, indirect calls, and calls to the functions that the host provides."""

from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from warpstore.backends.cpu.hostcalls import HOST_FUNCTIONS
from warpstore.backends.cpu.runtime import async_queue, services
from warpstore.backends.cpu.runtime.records import WORD
from warpstore.backends.cpu.runtime.state import Status
from warpstore.backends.cpu.translate.control import burn_fuel, stack_pointer
from warpstore.backends.cpu.translate.emitter import Emitter, Handler
from warpstore.backends.cpu.translate.registers import Register
from warpstore.backends.cpu.translate.scopes import Parameter
from warpstore.backends.cpu.translate.unit import I64
from warpstore.ptx import tree


class _Actuals(NamedTuple):
    """The actual parameters of a call."""

    results: list[Parameter]
    arguments: list[Parameter]

    def fit(self, callee: tree.Function) -> bool:
        def large_enough(actual: Sequence[Parameter], formal: Sequence[tree.Variable]) -> bool:
            pairs = zip(actual, formal, strict=False)
            return len(actual) == len(formal) and all(a.nbytes >= b.nbytes for a, b in pairs)

        return (
            callee.kind == "func"
            and large_enough(self.results, callee.results)
            and large_enough(self.arguments, callee.parameters)
        )


def _call(e: Emitter) -> None:
    operands = list(e.operands(1, 2, 3, 4))
    results = _take_list(operands)
    callee = operands.pop(0) if operands else None
    if not isinstance(callee, tree.Name):
        raise e.malformed("expected a function")
    arguments = _take_list(operands)
    passed = _Actuals([_pass(e, each) for each in results], [_pass(e, each) for each in arguments])

    if isinstance(e.find(callee.name), Register):
        _call_indirectly(e, e.word(callee, "u64"), passed)
    elif definition := e.unit.definitions.get(callee.name):
        if not passed.fit(definition):
            raise e.malformed(f"the arguments do not match the parameters of {callee.name}")
        _call_directly(e, definition, passed)
    elif callee.name in HOST_FUNCTIONS:
        _call_host(e, callee.name, passed)
    else:
        e.stop(f"{callee.name} is called, but the PTX does not define it")

    for operand, result in zip(results, passed.results, strict=True):
        if isinstance(operand, tree.Name) and isinstance(
            register := e.find(operand.name), Register
        ):
            e.write(
                operand, e.builder.load(result.pointer, typ=ir.IntType(register.width), align=1)
            )


def _take_list(operands: list[tree.Operand]) -> tuple[tree.Operand, ...]:
    if operands and isinstance(first := operands[0], tree.Arguments):
        del operands[0]
        return first.items
    return ()


def _pass(e: Emitter, operand: tree.Operand) -> Parameter:
    """Return an operand as a parameter in memory, since everything is passed by pointer."""
    binding = e.find(operand.name) if isinstance(operand, tree.Name) else None
    if isinstance(binding, Parameter):
        return binding
    width = max(binding.width, 64) if isinstance(binding, Register) else 64
    pointer = e.allocate(width // 8)
    e.builder.store(e.read(operand, f"b{width}"), pointer, align=1)
    return Parameter(pointer, width // 8)


def _call_directly(e: Emitter, callee: tree.Function, passed: _Actuals) -> None:
    builder = e.builder
    e.unit.callees[e.source.name].add(callee.name)
    pointers = [each.pointer for each in (*passed.results, *passed.arguments)]
    if e.source.kind == "entry":
        e.set_state("call_site", e.site())
    else:
        burn_fuel(e)
        depth = builder.sub(e.constant("stack"), stack_pointer(e))
        too_deep = builder.or_(
            builder.icmp_signed(">", depth, e.constant("machine.frame_limit")),
            builder.icmp_signed(">", e.state("local_bytes"), e.constant("machine.local_limit")),
        )
        with e.if_unlikely(too_deep):
            e.stop(status=Status.STACK_OVERFLOW)
    builder.call(e.unit.function(callee), [e.thread, *pointers])
    if e.source.kind == "entry":
        e.set_state("call_site", I64(0))


def _call_indirectly(e: Emitter, address: ir.Value, passed: _Actuals) -> None:
    """Emit a switch over the possible targets, so that an invalid pointer faults cleanly."""
    builder = e.builder
    invalid, done = e.function.append_basic_block(), e.function.append_basic_block()
    switch = builder.switch(address, invalid)
    for name, candidate in e.unit.definitions.items():
        if name == candidate.name and name in e.unit.address_taken and passed.fit(candidate):
            builder.position_at_end(e.function.append_basic_block())
            switch.add_case(I64(e.unit.code_address(name)), builder.block)
            _call_directly(e, candidate, passed)
            builder.branch(done)
    builder.position_at_end(invalid)
    e.stop("a call through a pointer that leads to no function with these parameters")
    builder.branch(done)
    builder.position_at_end(done)


def _call_host(e: Emitter, name: str, passed: _Actuals) -> None:
    builder = e.builder
    if len(passed.arguments) != HOST_FUNCTIONS[name]:
        raise e.malformed(f"{name} takes {HOST_FUNCTIONS[name]} arguments")
    if name == "free":  # a copy that is in flight may use the block
        e.service(async_queue.complete_all)
    words = e.allocate(WORD * len(passed.arguments))
    for index, argument in enumerate(passed.arguments):
        value = builder.load(argument.pointer, typ=_word_of(argument), align=1)
        builder.store(e.resize(value, 64), e.offset_pointer(words, WORD * index))
    returned = e.service(services.call_host, e.site(name), builder.ptrtoint(words, I64))
    for result in passed.results:
        builder.store(e.resize(returned, _word_of(result).width), result.pointer, align=1)


def _word_of(parameter: Parameter) -> ir.IntType:
    return ir.IntType(8 * min(max(parameter.nbytes, 1), WORD))


HANDLERS: dict[str, Handler] = {"call": _call}
