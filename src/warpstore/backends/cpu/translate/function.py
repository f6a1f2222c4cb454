"""Translation of one function: its frame, its scopes and its statements."""

from llvmlite import ir

from warpstore.backends.cpu.runtime.state import Space, Status
from warpstore.backends.cpu.translate import (
    addresses,
    arithmetic,
    atomics,
    bulk_copies,
    calls,
    clusters,
    control,
    copies,
    matrices,
    mbarriers,
    tensor_maps,
    transfers,
    warps,
    wgmma,
)
from warpstore.backends.cpu.translate.emitter import Emitter, Handler
from warpstore.backends.cpu.translate.layout import align_up
from warpstore.backends.cpu.translate.registers import Register
from warpstore.backends.cpu.translate.scopes import Binding, Label, Local, Parameter, SymbolTable
from warpstore.backends.cpu.translate.unit import I64, Unit, Unsupported
from warpstore.ptx import tree
from warpstore.ptx.tokens import malformed

MAX_LOCAL_BYTES = 512 << 10
MAX_PARAMETER_BYTES = 32 << 10
LOCAL_ALIGNMENT = 64

_FAMILIES = (
    *(addresses, atomics, bulk_copies, calls, clusters, control, copies),
    *(matrices, mbarriers, tensor_maps, transfers, warps, wgmma),
)
# A key is an opcode, or an opcode and one of its modifiers, which takes precedence.
_HANDLERS: dict[str, Handler] = {
    key: handler for family in _FAMILIES for key, handler in family.HANDLERS.items()
}


def translate_function(unit: Unit, source: tree.Function) -> Emitter:
    assert source.body
    unit.callees[source.name] = set()
    e = Emitter(unit, source)
    builder = e.builder
    start, body = builder.block, e.function.append_basic_block()
    callers_local_bytes = I64(0)
    if source.kind == "func":
        callers_local_bytes = e.state("local_bytes")
        padded = builder.add(callers_local_bytes, I64(LOCAL_ALIGNMENT - 1))
        e.local_base = builder.and_(padded, I64(-LOCAL_ALIGNMENT))

    builder.position_at_end(body)
    _bind_parameters(e)
    _scope(e, source.body)
    _fall_through(e, e.exit)
    wgmma.complete_products(e)
    if source.kind == "func":
        _store_results(e)
        e.set_state("local_bytes", callers_local_bytes)
    builder.ret_void()

    # Only now is the size of the frame known.
    builder.position_at_end(start)
    if e.local_bytes or source.kind == "entry":
        e.set_state("local_bytes", builder.add(e.local_base, I64(e.local_bytes)))
    builder.branch(body)
    e.prologue.branch(start)
    e.registers.finish()
    e.frame_bytes += e.accumulators.finish()
    return e


def _bind_parameters(e: Emitter) -> None:
    source, bindings = e.source, e.names.bindings
    if source.kind == "entry":
        for parameter in source.parameters:
            bindings[parameter.name] = e.unit.layout.place(parameter, Space.CONST)
        return
    assert source.body
    address_taken = {
        name
        for each in tree.walk(source.body)
        if isinstance(each, tree.Instruction) and each.opcode in ("mov", "cvta")
        for name in tree.names(each.operands)
    }
    formals = (*source.results, *source.parameters)
    for formal, pointer in zip(formals, e.function.args[1:], strict=True):
        if formal.space == "reg":
            register = bindings[formal.name] = Register(tree.TYPE_BITS[formal.type])
            value = e.builder.load(pointer, typ=ir.IntType(register.width), align=1)
            e.write(tree.Name(formal.name), value)
        elif formal.name in address_taken:
            copy = bindings[formal.name] = _local(e, formal)
            e.copy(_local_pointer(e, copy), pointer, I64(copy.nbytes))
        else:
            bindings[formal.name] = Parameter(pointer, formal.nbytes)


def _store_results(e: Emitter) -> None:
    for formal, pointer in zip(e.source.results, e.function.args[1:], strict=False):
        match e.names.bindings[formal.name]:
            case Register() as register:
                e.builder.store(e.registers.read(register), pointer, align=1)
            case Local() as copy:
                e.copy(pointer, _local_pointer(e, copy), I64(copy.nbytes))


def _local_pointer(e: Emitter, local: Local) -> ir.Value:
    return e.offset_pointer(
        e.pointer(e.builder.add(e.constant("stack"), e.local_base)), local.offset
    )


def _local(e: Emitter, variable: tree.Variable) -> Local:
    offset = align_up(e.local_bytes, variable.alignment)
    e.local_bytes = offset + variable.nbytes
    if e.local_bytes > MAX_LOCAL_BYTES:
        raise malformed(variable.line, f"a function has at most {MAX_LOCAL_BYTES} local bytes")
    return Local(offset, variable.nbytes)


def _declare(e: Emitter, variable: tree.Variable) -> Binding:
    if variable.space == "reg":
        return Register(tree.TYPE_BITS[variable.type])
    if variable.space == "local":
        return _local(e, variable)
    if variable.space != "param":
        return e.unit.place(variable)
    if variable.nbytes > MAX_PARAMETER_BYTES:
        raise malformed(variable.line, f"a parameter has at most {MAX_PARAMETER_BYTES} bytes")
    return Parameter(e.allocate(variable.nbytes), variable.nbytes)


def _scope(e: Emitter, scope: tree.Scope) -> None:
    outer = e.names
    names = e.names = SymbolTable(outer)
    # These may be used before they are defined.
    for statement in scope.statements:
        if isinstance(statement, tree.Label):
            if statement.name in names.bindings:
                raise malformed(statement.line, f"the label {statement.name} is defined twice")
            names.bindings[statement.name] = Label(e.function.append_basic_block())
        elif isinstance(statement, tree.Targets | tree.Prototype):
            names.bindings[statement.name] = statement
    labels = {name: each for name, each in names.bindings.items() if isinstance(each, Label)}

    for statement in scope.statements:
        match statement:
            case tree.Instruction():
                _instruction(e, statement)
            case tree.Label(name):
                labels[name].placed = True
                _fall_through(e, labels[name].block)
            case tree.Variable(space="reg", vector=2 | 4 | 8):
                raise malformed(statement.line, "the cpu device has no vector registers")
            case tree.Variable(space="reg", count=int()):
                names.families[statement.name] = statement
            case tree.Variable():
                names.bindings[statement.name] = _declare(e, statement)
            case tree.Location():
                e.track_location(statement)
            case tree.Scope():
                _scope(e, statement)
    e.names = outer


def _fall_through(e: Emitter, block: ir.Block) -> None:
    e.registers.leave_block()
    e.builder.branch(block)
    e.builder.position_at_end(block)
    e.registers.clear_cache()
    e.accumulators.may_be_pending = True


def _instruction(e: Emitter, instruction: tree.Instruction) -> None:
    e.instruction = instruction
    if e.accumulators.are_awaited_by(instruction):
        wgmma.complete_products(e)
    if not instruction.guard:
        _execute(e)
        return
    guard, after = e.read(instruction.guard, "pred"), e.function.append_basic_block()
    e.registers.leave_block()
    if target := control.forward_target(e):
        e.builder.cbranch(guard, target, after)
    else:
        taken = e.function.append_basic_block()
        e.builder.cbranch(guard, taken, after)
        e.builder.position_at_end(taken)
        with e.registers.conditionally():
            _execute(e)
        e.builder.branch(after)
    e.builder.position_at_end(after)


def _execute(e: Emitter) -> None:
    opcode = e.instruction.opcode
    handler = _HANDLERS.get(opcode, arithmetic.compute)
    for modifier in e.instruction.modifiers:
        handler = _HANDLERS.get(f"{opcode}.{modifier}", handler)
    try:
        handler(e)
    except Unsupported as error:
        lacking = str(error) or f"this form of {e.instruction.mnemonic}"
        e.stop(f"the cpu device lacks {lacking}", Status.UNSUPPORTED)
