"""What is worth mending in a run, costliest first, and the verdict that follows from it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from symshape.report.compiles import CompileCounts
from symshape.report.data import times
from symshape.report.page import Item
from symshape.runtime.log import remedies
from symshape.runtime.log.records import RecompileRecord, SyncRecord


class Causes(NamedTuple):
    recompiles: list[Item]  # that go on
    syncs: list[Item]
    routine: list[Item]  # reads that are seldom, or are one value in a step, as for a log
    warm_up: list[Item]
    root: RecompileRecord | None

    def next_step(self, has_settled: bool) -> str:
        if self.root and remedies.is_auto(self.root.remedy):  # though its line may sync as well
            return f"Next: at {self.root.site}: {self.root.remedy}"
        for item in (*self.recompiles, *self.syncs):
            if remedies.is_remedy(remedy := item.note.partition("\n")[0]) and remedy != _AS_ABOVE:
                return f"Next: at {item.site}: {remedy}"
        if has_settled or self.recompiles:
            return "No line is at fault." if self.recompiles else "Nothing to mend."
        return "Next: run it for longer, since each cause so far has come only once."


_AS_ABOVE = "As above."


def sort(
    syncs: Sequence[SyncRecord], recompiles: Sequence[RecompileRecord], counts: CompileCounts
) -> Causes:
    """Of the lines that compile equally often, the first that a step meets is the root."""
    ranked = sorted(recompiles, key=lambda r: (r.remedy == remedies.UNSEEN, -counts.lately(r)))
    lasting = [record for record in ranked if not counts.is_warm_up(record)]
    if any(record.remedy != remedies.UNSEEN for record in lasting):
        lasting = [record for record in lasting if record.remedy != remedies.UNSEEN]
    synced = dict.fromkeys(sync.site for sync in syncs)
    leading = {
        record.site: None for record in lasting if counts.has_steps or record.site not in synced
    }
    told = lasting if counts.has_steps else ranked  # beside a line's syncs
    first = [
        item
        for site in leading
        for item in sync_items([sync for sync in syncs if sync.site == site], told)
        or [_recompile_item(record, False) for record in lasting if record.site == site]
    ]
    others = sorted((sync for sync in syncs if sync.site not in leading), key=lambda s: -s.count)
    routine = [
        sync for sync in others if counts.has_steps and _is_routine(sync, counts.totals.steps)
    ]
    # The user's own lines first: the rest mostly follows from what they pass in.
    passing = sorted(filter(counts.is_warm_up, ranked), key=lambda r: bool(r.site.caller))
    return Causes(
        _without_repeats(first),
        _without_repeats(sync_items([sync for sync in others if sync not in routine], told)),
        sync_items(routine, told),
        [_recompile_item(record, True) for record in passing if record.site not in synced],
        next(iter(lasting), None),
    )


def _is_routine(sync: SyncRecord, steps: int) -> bool:
    is_a_value = sync.cause in (".item()", ".cpu()", ".tolist()", "float(tensor)", "printing")
    return sync.steps < steps / 2 or (is_a_value and sync.count <= sync.steps + 1)


def _without_repeats(items: Sequence[Item]) -> list[Item]:
    notes = [None, *(item.note for item in items)]
    return [
        item._replace(note=_AS_ABOVE) if item.note == above else item
        for item, above in zip(items, notes)
    ]


def _recompile_item(record: RecompileRecord, is_warm_up: bool) -> Item:
    has_settled = is_warm_up and record.remedy == remedies.SETTLES
    return Item(
        record.site, record.cause + times(record.count), "" if has_settled else record.remedy
    )


def sync_items(syncs: Sequence[SyncRecord], recompiles: Sequence[RecompileRecord]) -> list[Item]:
    """Each line's last sync also tells of that line's recompiles."""
    last = {sync.site: sync for sync in syncs}
    items = []
    for sync in syncs:
        notes = [sync.remedy] + [
            f"It also changes the graph: {r.cause}. {r.remedy.removeprefix(sync.remedy).strip()}"
            for r in recompiles
            if last.get(r.site) is sync
        ]
        headline = f"{sync.cause} needs {sync.needs}{times(sync.count)}"
        items.append(Item(sync.site, headline, "\n".join(map(str.strip, notes))))
    return items
