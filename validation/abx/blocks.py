"""Which items ABX compares: groups of one phone, speaker and context, and the blocks that they form."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cpc_speech.configs.schema import AbxSettings
from cpc_speech.validation.abx.items import Item

Group = list[int]  # the numbers of the items of one phone, speaker and context
Sampler = Callable[[int | None, list], list]


class Block(NamedTuple):
    """One speaker in one context."""

    own: list[Group]  # the speaker's, from which A and B come
    x: list[tuple[int, Group]]  # each with the index of the group in `own` that has its phone


def make_blocks(items: list[Item], settings: AbxSettings, seed: int) -> list[Block]:
    draws = random.Random(seed)

    def at_most(limit: int | None, things: list) -> list:
        return draws.sample(things, limit) if limit and len(things) > limit else things

    by_context: dict = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for number, item in enumerate(items):
        by_context[item.context][item.speaker][item.phone].append(number)
    blocks: list[Block] = []
    for by_speaker in by_context.values():
        blocks += _blocks_of_context(list(by_speaker.values()), settings, at_most)
    return blocks


def _blocks_of_context(
    speakers: list[dict[str, Group]], settings: AbxSettings, at_most: Sampler
) -> Iterator[Block]:
    """`speakers` has each speaker's groups, by phone."""
    groups_of_phone = defaultdict(list)
    for by_phone in speakers:
        for phone, group in by_phone.items():
            by_phone[phone] = at_most(settings.max_group, group)
            groups_of_phone[phone].append(by_phone[phone])

    limit = settings.max_x_speakers
    for by_phone in speakers:
        if len(by_phone) < 2:  # no B
            continue
        x = []
        for index, (phone, own) in enumerate(by_phone.items()):
            if len(own) > 1:  # within a speaker, A and X are two of one group
                x.append((index, own))
            # One more than needed, since the draw may hold the speaker's own group.
            drawn = at_most(limit + 1 if limit else None, groups_of_phone[phone])
            others = at_most(limit, [group for group in drawn if group is not own])
            x += [(index, group) for group in others]
        if x:
            yield Block(list(by_phone.values()), x)


def items_used(blocks: list[Block]) -> set[int]:
    used: set[int] = set()
    for block in blocks:
        used.update(*block.own)
        used.update(*(group for _, group in block.x))
    return used


def count_triples(blocks: list[Block]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for block in blocks:
        own_items = sum(len(group) for group in block.own)
        for index, x in block.x:
            a = block.own[index]
            b_count = own_items - len(a)
            if x is a:
                counts["within_triples"] += len(x) * (len(a) - 1) * b_count
            else:
                counts["across_triples"] += len(x) * len(a) * b_count
    return counts
