"""Whether the calls of a played script could have happened one at a time."""

import collections
import itertools

import numpy as np
from lists import Call

Event = collections.namedtuple("Event", "call ok key value start end")
_IMPOSSIBLE = object()


def _after(event, held):
    """What the key holds afterwards: None or a value."""
    if event.call == Call.ASSIGN:
        return event.value
    if bool(event.ok) != (held is None if event.call == Call.INSERT else held is not None):
        return _IMPOSSIBLE
    if event.call == Call.FIND and event.ok and event.value != held:
        return _IMPOSSIBLE
    changes = {Call.INSERT: event.value, Call.ERASE: None} if event.ok else {}
    return changes.get(event.call, held)


def _only_reads(event):
    return event.call in (Call.FIND, Call.CONTAINS) or not (event.ok or event.call == Call.ASSIGN)


def is_linearizable(events, first, last):
    """For one key, which went from holding `first` to `last`. It is a depth-first search."""
    events = sorted(events, key=lambda event: event.start)
    states, seen = [(0, first)], set()
    while states:
        done, held = state = states.pop()
        if state in seen:
            continue
        seen.add(state)
        horizon, moves = np.inf, []
        for at in range((~done & done + 1).bit_length() - 1, len(events)):
            if events[at].start > horizon:
                break
            if not done >> at & 1:
                horizon = min(horizon, events[at].end)
                if (after := _after(events[at], held)) is not _IMPOSSIBLE:
                    moves.append((at, after))
        if horizon == np.inf and held == last:
            return True
        # A read that can go now loses nothing by it.
        moves = [move for move in moves if _only_reads(events[move[0]])][:1] or moves
        moves.sort(key=lambda move: -events[move[0]].end)
        states += [(done | 1 << at, after) for at, after in moves]
    return False


def assert_linearizable(played, before, after):
    """Linearizability is local, so each key is judged alone. Gives how many calls overlapped."""
    by_key = collections.defaultdict(list)
    for step in played[~np.isin(played["call"], [Call.NOTHING, Call.LOWER_BOUND])].tolist():
        by_key[Event(*step).key].append(Event(*step))
    overlaps = 0
    for key in {*by_key, *before, *after}:
        events = sorted(by_key[key], key=lambda event: event.start)
        assert is_linearizable(events, before.get(key), after.get(key)), (key, events)
        overlaps += sum(b.start < a.end for a, b in itertools.pairwise(events))
    return overlaps
