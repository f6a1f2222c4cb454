"""The instrumentation of bulk and tensor copies, of `wgmma`, and of the groups that they end in."""

from warpstore.checker.analysis.classifier import sites_of
from warpstore.checker.analysis.sites import Role, Shape, Site
from warpstore.checker.analysis.transfers import coordinates_of, multicast_mask, product_rows
from warpstore.checker.instrument.snippets import Context, hook, render_operand
from warpstore.checker.layout import Feature, Queue
from warpstore.ptx import tree

_RUN_LENGTH = 4  # of the products that one hook checks
_LEAVING = ("ret", "exit", "trap", "call")


class Transfers:
    """A method that takes a site's number, the site and its PTX returns new PTX."""

    def __init__(self, context: Context) -> None:
        self._context, self._plan, program = context, context.plan, context.plan.program
        # %ws_copying can then say that the open group has a copy.
        self._sees_commits = context.in_entry and program.are_in_entry(
            program.sites_with(Role.GROUP)
        )
        self._is_quick = context.quick_barriers and self._sees_commits
        self._run: list[str] = []  # the hook's arguments for the products that it has yet to check

    def begin_copy(self) -> str:
        """Return PTX that notes a `cp.async` as in flight."""
        if not self._is_quick:
            return hook("begin_copy") * (Feature.PHASES not in self._context.features)
        return f"""{{
            @%ws_copying bra $ws_begun; {hook("quick_begin_copy")} mov.pred %ws_copying, 1;
            $ws_begun:
        }}"""

    def access(self, number: int, site: Site, inner: str) -> str:
        """Instrument a product or a store. Other copies are checked at their mbarrier's site."""
        if site.queue is Queue.PRODUCTS:
            return self._product(number, site, inner) if number in self._plan.checked else inner
        is_first = site.queue is Queue.BULK and site.writes and Queue.BULK in self._plan.queues
        return self.copy(number, site, inner) if is_first else inner

    def copy(self, number: int, site: Site, inner: str) -> str:
        program, instruction = self._plan.program, site.instruction
        numbers = {program.sites[each]: each for each in program.sites_at[program.nodes[number]]}
        text = ".reg .b64 %ws_target, %ws_source; .reg .b32 %ws_barrier, %ws_blocks;"
        text += "mov.b64 %ws_source, 0; mov.b32 %ws_barrier, 0;" + _blocks(site)
        tags = {"target": 0, "source": 0, "barrier": 0}
        # A side that is private has no site, and still tells the copy's block and its size.
        sides = list(sites_of(instruction))
        for side in sides:
            name = "barrier" if side.role is Role.SIGNAL else "target" if side.writes else "source"
            tags[name] = self._plan.tags.get(numbers.get(side, 0), 0)
            text += self._context.address(side, generic=side.space == "global")
            text += f"{'cvt.u32.u64' if name == 'barrier' else 'mov.b64'} %ws_{name}, %ws_address;"
        common = "%ws_target", "%ws_source", "%ws_barrier", "%ws_blocks", *tags.values()
        if sides[0].shape is Shape.BOX:
            text += _im2col_offsets(instruction)
            coordinates = map(render_operand, coordinates_of(instruction))
            return text + hook("tensor_copy", *common, *coordinates, "%ws_value") + inner
        is_bulk = sides[0].shape is Shape.BULK
        nbytes = render_operand(instruction.operands[2]) if is_bulk else sides[0].nbytes
        return text + hook("bulk_copy", *common, nbytes, int(is_bulk)) + inner

    def group(self, number: int, site: Site, inner: str) -> str:
        if site.queue not in self._plan.queues:
            return inner
        tag, modifiers = self._plan.tags[number], site.instruction.modifiers
        unfinished = next(map(render_operand, site.instruction.operands), 0)
        if site.queue is Queue.PRODUCTS:
            commit, wait = hook("commit_products", tag), hook("wait_for_products", unfinished, tag)
        elif self._is_quick:
            commit = hook("quick_commit", tag) + "mov.pred %ws_copying, 0;"
            wait = hook("quick_wait", unfinished, tag)
        else:
            commit = hook("commit", int(site.queue), tag)
            wait = hook("wait", int(site.queue), unfinished, int("read" in modifiers), tag)
        return (
            inner
            + commit * ("wait_group" not in modifiers)
            + wait * ("commit_group" not in modifiers)
        )

    def _product(self, number: int, site: Site, inner: str) -> str:
        """Note a product's descriptors, and after the last of its run check them all."""
        _, a, b, *_ = site.instruction.operands
        index, shape = len(self._run), _product_shape(site)
        text = f"mov.b64 %ws_operand{2 * index}, {render_operand(a) if shape[0] else 0};"
        text += f"mov.b64 %ws_operand{2 * index + 1}, {render_operand(b)};" + inner
        self._run.append(
            f"%ws_operand{2 * index}, %ws_operand{2 * index + 1}, {self._plan.tags[number]}"
        )
        if len(self._run) < _RUN_LENGTH and self._is_continued(number, site):
            return text
        run, self._run = self._run + ["0, 0, 0"] * (_RUN_LENGTH - len(self._run)), []
        return text + hook("products", *run, *shape)

    def _is_continued(self, number: int, site: Site) -> bool:
        """Return whether the next site is a like product, which always runs with this one."""
        program, flow = self._plan.program, self._plan.program.flow
        if number + 1 not in self._plan.checked:
            return False
        following, first = program.sites[number + 1], program.nodes[number]
        return (
            following.shape is Shape.OPERANDS
            and _product_shape(following) == _product_shape(site)
            and not (site.instruction.guard or following.instruction.guard)
            and all(
                flow.successors[node] == [node + 1]
                and flow.predecessors[node + 1] == [node]
                and flow.code[node].opcode not in _LEAVING
                for node in range(first, program.nodes[number + 1])
            )
        )


def _product_shape(site: Site) -> tuple[int, int, int]:
    """Return the rows of a product's operands in shared memory, and which are transposed."""
    # After a predicate and two signs, 16-bit operands say if they are transposed. B is last.
    options = site.instruction.operands[6:]
    *_, of_a, of_b = False, False, *(each != tree.Integer(0) for each in options)
    return *product_rows(site), of_b << 1 | of_a


def _blocks(site: Site) -> str:
    """Return PTX for the mask of a copy's target blocks. It is zero if the address tells."""
    if mask := multicast_mask(site.instruction):
        return f"cvt.u32.u16 %ws_blocks, {render_operand(mask)};"
    if site.remote:
        return "mov.b32 %ws_blocks, 0;"
    return "mov.u32 %ws_blocks, %cluster_ctarank; shl.b32 %ws_blocks, 1, %ws_blocks;"


def _im2col_offsets(instruction: tree.Instruction) -> str:
    """Return PTX that packs an im2col load's offsets into %ws_value."""
    offsets = _items(instruction.operands[3]) if "im2col" in instruction.modifiers else []
    return "mov.b64 %ws_value, 0;" + "".join(
        f"cvt.u64.u16 %ws_address, {each}; mad.lo.u64 %ws_value, %ws_value, 65536, %ws_address;"
        for each in reversed(offsets)
    )


def _items(operand: tree.Operand) -> list[str]:
    return list(
        map(render_operand, operand.items if isinstance(operand, tree.Vector) else [operand])
    )
