"""The promise, with the power cut at each system call of a log's life, and of its recovery."""

import itertools
import os
from typing import NamedTuple

import numpy as np
import pytest
from logs import DURABILITIES, KINDS, Call, Script, append, contents, stored
from power import Medium, Recorder

import warpstore as ws
from warpstore.log.format import BLOCK, FRAMES_START, SUPERBLOCKS

PARTITIONS, CAPACITY = 3, 1 << 20


@pytest.fixture
def tmp_path(folder_in_memory):
    return folder_in_memory


class Promise(NamedTuple):
    """Each partition is one of its `states`, or else all together are one of `wholes`."""

    states: list
    wholes: tuple = ()

    def allows(self, stacks):
        return stacks in self.wholes or all(
            stack in states for stack, states in zip(stacks, self.states, strict=True)
        )


class Life:
    """Does things to a log, and knows what has been marked_size at each moment."""

    def __init__(self, system, path, dev, **options):
        self.path, self.dev, self.durability = path, dev, options["durability"]
        self.log = ws.Log.create(
            path, partitions=PARTITIONS, capacity=CAPACITY, device=dev, **options
        )
        self.first = Medium(path.read_bytes())
        self.stacks = [b""] * PARTITIONS
        self.durable = list(self.stacks)
        self.recorder = Recorder(system)
        self._settle()

    def play(self, script):
        courses = [
            script.states(n, stack, CAPACITY, self.durability)
            for n, stack in enumerate(self.stacks)
        ]

        def promise():
            """The last commit that has returned, or the next if it has begun."""
            allowed = []
            for (states, commits), finished, before in zip(
                courses, script.finished.tolist(), self.durable, strict=True
            ):
                begun = [before] + [states[step] for step in commits if step <= finished + 1]
                allowed.append(begun[-1 - (finished + 1 in commits) :])
            return Promise(allowed)

        self.recorder.take_note = promise
        script.start(self.log).results()
        self.stacks = [states[-1] for states, _ in courses]
        self.durable = [states[-1] for states in promise().states]
        self._settle()

    def call(self, name):
        """Make a host call, which is atomic across partitions."""
        if name == "clear":
            self.stacks = [b""] * PARTITIONS
        self.recorder.take_note = lambda: Promise([[each] for each in self.durable], (self.stacks,))
        if name == "open":
            self.log = ws.Log.open(self.path, device=self.dev)
        else:
            getattr(self.log, name)()
        self.durable = list(self.stacks)
        self._settle()

    def moments(self, skipped=None):
        return moments(self.first, self.recorder.events, skipped)

    def _settle(self):
        self.recorder.take_note = lambda: Promise([[each] for each in self.durable])
        self.recorder.add("returned")


def live(system, path, dev, **options):
    life = Life(system, path, dev, **options)
    for seed, calls in enumerate(["commit", "close open clear", "commit close open", "close"]):
        life.play(Script.random(seed, 14, PARTITIONS, longest=3000))
        life.play(Script(Call.APPEND, [5, 9, 300_000 if seed == 0 else 5000], seed=seed))
        life.play(Script(Call.DROP, [0, 1, 4000], seed=seed))
        for name in calls.split():
            life.call(name)
        if seed == 0:
            life.play(Script([[Call.DROP], [Call.COMMIT]], [0, 0, 290_000]))
    return life


def purpose(medium, previous):
    """Return a sync's purpose, judged by what it follows."""
    last = medium.pending[-1] if medium.pending else None
    is_mark = previous == "commit"
    if last is None or last.call == "ftruncate":
        return "cut" if previous == "second superblock" else "growth"
    if last.position in SUPERBLOCKS and is_mark:
        return "mark"
    if last.position in SUPERBLOCKS:
        return "second superblock" if previous == "first superblock" else "first superblock"
    frame = next(
        each for each in medium.pending if each.position >= FRAMES_START and any(each.data)
    )
    epochs = {medium.synced[at : at + 8] for at in SUPERBLOCKS}
    return "commit" if frame.data[:8] in epochs else "compaction"


def moments(medium, events, skipped=None):
    """The file before each event, with that event. Syncs with the `skipped` purpose do nothing."""
    whole, why = medium, None
    for event in events:
        yield medium, event
        if event.call == "fdatasync":
            why = purpose(whole, why)
        if event.call == "returned":
            why = why if why == "commit" else None
        else:
            whole = whole.after(event)
            medium = medium if event.call == "fdatasync" and why == skipped else medium.after(event)


def breaches(moments, path):
    """Each outcome of a power cut that breaks its promise."""
    rng = np.random.default_rng(0)
    for medium, event in moments:
        for image in medium.outcomes(rng):
            path.write_bytes(image)
            try:
                if not event.note.allows(stored(path)):
                    yield "wrong contents", event[:2]
            except ws.CorruptionError as error:
                yield str(error), event[:2]


def recoveries(life, system, dev, path):
    """The moments of opening, then a commit, after a kill and after power cuts."""
    rng = np.random.default_rng(1)
    for medium, event in life.moments():
        cuts = list(medium.outcomes(rng))
        for start in (medium, Medium(cuts[rng.integers(len(cuts))])):
            path.write_bytes(start.cached())
            recorder = Recorder(system, lambda event=event: event.note)
            log = ws.Log.open(path, device=dev)
            found = contents(log)
            assert event.note.allows(found)
            script = Script([[Call.APPEND], [Call.COMMIT]], 7)
            after = [found[0] + script.record(0, 0), *found[1:]]
            recorder.take_note = lambda found=found, after=after: Promise(
                [[]] * PARTITIONS, (found, after)
            )
            recorder.add("returned")
            script.start(log).results()
            log._state.discard()
            yield from moments(start, recorder.events)


@pytest.mark.usefixtures("little_slack")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("durability", DURABILITIES)
def test_a_power_cut_at_each_system_call(dev, system, path, kind, durability):
    life = live(system, path, dev, kind=kind, durability=durability)
    superblocks = [each.data for each in life.recorder.events if each.position == BLOCK]
    starts = [int.from_bytes(each[8:16], "little") for each in superblocks]
    assert any(
        a > b == FRAMES_START for a, b in itertools.pairwise(starts)
    )  # so it has been compacted
    assert not list(breaches(life.moments(), path))


@pytest.mark.usefixtures("little_slack")
@pytest.mark.slow
def test_a_power_cut_at_each_system_call_of_recovery(dev, system, path):
    life = live(system, path, dev, durability="on_commit")
    crashed = path.with_name("crashed")
    assert not list(breaches(recoveries(life, system, dev, crashed), path))


@pytest.mark.usefixtures("little_slack")
@pytest.mark.parametrize(
    "sync", ["commit", "compaction", "growth", "first superblock", "second superblock"]
)
def test_no_sync_can_be_left_out(dev, system, path, sync):
    life = live(system, path, dev, durability="on_commit")
    assert next(breaches(life.moments(skipped=sync), path), None)


@pytest.mark.parametrize("skipped", [None, "cut"])
def test_a_frame_from_before_a_crash_never_joins_a_new_one(dev, system, path, skipped):
    """A commit's first frame is lost, but not its second. A new one just fills the gap."""
    life = Life(system, path, dev, durability="on_commit")
    life.play(Script(Call.APPEND, [300_000, 0, 0]))
    life.log.commit()
    life.log._state.discard()
    with path.open("r+b") as file:
        file.write(life.first.synced + bytes(BLOCK))  # the commit was never marked
    life.first, life.stacks = Medium(path.read_bytes()), [b""] * PARTITIONS
    life.recorder.events.clear()
    life.call("open")
    life.play(Script(Call.APPEND, [246_000, 0, 0], seed=1))
    life.call("commit")
    life.log._state.discard()
    assert any(breaches(life.moments(skipped), path)) == bool(skipped)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_new_log_is_on_the_disk_whole_or_not_at_all(dev, disk, overwrite):
    path, old = disk.folder / "x.log", {"x.log": b"old"} if overwrite else {}
    for name, data in old.items():
        (disk.folder / name).write_bytes(data)
    disk.settle()
    with ws.Log.create(path, partitions=2, overwrite=overwrite, device=dev):
        assert [synced for synced, _ in disk.history] == [old]
        assert stored(disk.crash() / "x.log") == [b"", b""]


def test_opening_syncs_a_name_that_a_killed_creator_did_not(dev, disk, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        ws.Log.create(disk.folder / "x.log", partitions=2, device=dev).close()
    assert not disk.contents()
    with ws.Log.open(disk.folder / "x.log", device=dev) as log:
        assert append(log, 5) == stored(disk.crash() / "x.log")


def test_an_append_to_a_shared_partition_is_synced_when_it_returns(ring_dev, system, path):
    """Whichever thread has sent it."""
    script = Script(Call.APPEND, np.full((4, 96), 8))
    with ws.Log.create(path, partitions=2, kind="shared", device=ring_dev) as log:
        first, recorder = (
            Medium(path.read_bytes()),
            Recorder(system, lambda: script.finished.copy()),
        )
        script.start(log).results()
        recorder.add("returned")
        events = list(recorder.events)
    for medium, event in moments(first, events):
        path.write_bytes(medium.synced)
        kept = b"".join(stored(path))
        for thread, count in enumerate(event.note):
            assert all(script.record(step, thread) in kept for step in range(count))
    assert event.note.sum() == script.calls.size
    assert sum(each.call == "fdatasync" for each in events) < script.calls.size / 4
