"""Time two things in turn, so that both meet the same machine."""

import time
from statistics import median


def side_by_side(ours, theirs, seconds=1.0):
    """The median CPU time of each, over three or more turns after a first, and their results."""
    results, turns, began = (ours(), theirs()), [], time.process_time()
    while len(turns) < 3 or time.process_time() - began < seconds:
        turns.append([timed(ours), timed(theirs)])
    return dict(
        zip(("ours", "theirs"), map(median, zip(*turns, strict=True)), strict=True)
    ), results


def timed(work):
    began = time.process_time()
    work()
    return time.process_time() - began
