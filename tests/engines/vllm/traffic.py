"""Seeded requests for tiny models."""

import random


def prompt(seed, length):
    return random.Random(seed).choices(range(10, 2000), k=length)


def request(name, tokens, new=4, **more):
    return {"name": name, "prompt": tokens, "new": new, **more}


def mixed(rounds=3, width=7):
    """Shared prefixes, salts, repeats, second turns, aborts, and more at once than a small pool holds."""
    chance = random.Random(0)
    plan = []
    prefixes = [prompt(index, length) for index, length in enumerate((0, 17, 40, 70))]
    for turn in range(rounds):
        requests = [request(f"r{turn}-0", prompt("loop", 5) * 6, 30)]  # n-grams can be drafted from it
        for index in range(1, width):
            name = f"r{turn}-{index}"
            each = request(name, chance.choice(prefixes) + prompt(name, chance.randint(2, 30)), chance.randint(2, 40))
            if index == 1:
                each |= {"prompt": prompt(name, 14), "new": 36, **({"continues": f"r{turn - 1}-1"} if turn % 2 else {})}
            elif index == 2:
                each |= {"new": 60, "aborted_after": chance.randint(1, 9)}
            elif index == 3:
                each["more"] = {"cache_salt": chance.choice("xy")}
            requests.append(each | {"joins_after": chance.choice((0, 0, 2, 9))})
        plan.append(requests)
    return plan
