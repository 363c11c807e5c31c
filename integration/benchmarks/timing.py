"""Time two things in turn, so that both meet the same machine."""

import time
from statistics import median

import torch


def now():
    """CPU time or, once a GPU is in use, the clock's time when it has caught up."""
    if not torch.cuda.is_initialized():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def side_by_side(ours, theirs, seconds=1.0):
    """The median time of each, over three or more turns after a first, and their results."""
    results, turns, began = (ours(), theirs()), [], now()
    while len(turns) < 3 or now() - began < seconds:
        turns.append([timed(ours), timed(theirs)])
    return dict(
        zip(("ours", "theirs"), map(median, zip(*turns, strict=True)), strict=True)
    ), results


def timed(work):
    began = now()
    work()
    return now() - began


def in_turns(works, count):
    """The seconds of each of ``count`` calls of each work. Who goes first changes every round."""
    seconds = [[] for _ in works]
    for turn in range(count):
        for place in range(len(works)):
            index = (place + turn) % len(works)
            seconds[index].append(timed(works[index]))
    return seconds


def row(work, size, peer, ours, theirs, target):
    return dict(work=work, size=size, peer=peer, ours=ours, theirs=theirs, target=target)  # noqa: C408
