"""Made-up data."""

import random


def pairs(count):
    generator = random.Random(0)
    terms = [[generator.randrange(100) for _ in range(generator.randint(2, 6))] for _ in range(count)]
    return [
        {
            "prompt": "+".join(map(str, each)),
            "chosen": f"It is {sum(each)}, thanks" + "!" * generator.randrange(5),
            "rejected": "No" + "?" * generator.randint(1, 20),
        }
        for each in terms
    ]


def questions(count):
    return [{"question": "Say " + "x" * (3 * n % 11) + str(n), "answer": n, "level": n % 3} for n in range(count)]
