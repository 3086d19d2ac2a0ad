"""A user's file of rewards."""


def length_by_level(completions, level):
    return [len(completion) * each for completion, each in zip(completions, level, strict=True)]


def picky(completions, level):
    if level[0] == 0:
        raise ValueError("not at level 0")
    return [1.0] * len(completions)
