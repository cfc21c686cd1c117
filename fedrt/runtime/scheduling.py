"""Divides a cohort into stacks, the unit of work."""

import heapq
from collections.abc import Callable, Sequence


def make_stacks(clients: Sequence[int], size: Callable[[int], int], most: int) -> list[list[int]]:
    """The fewest stacks of at most `most` clients, with nearly equal numbers of examples.

    They depend on the cohort alone, never on the workers, so neither does any result.
    """
    stacks: list[list[int]] = [[] for _ in range(-(-len(clients) // most))]
    open_stacks = [(0, index) for index in range(len(stacks))]
    for negative_size, client in sorted((-size(client), client) for client in clients):
        load, index = heapq.heappop(open_stacks)
        stacks[index].append(client)
        if len(stacks[index]) < most:
            heapq.heappush(open_stacks, (load - negative_size, index))
    return [sorted(stack) for stack in stacks]
