"""Retrieval among look-alike keys, in a form that even a 135M model can do, and that needs nothing installed.

The document is a list of settings, such as `amber_harbor_ladder = 4821`. Each word recurs in many keys. A question is
the start of one line, which the model finishes.
"""

import random
from collections.abc import Callable
from functools import partial

from openattn_plugin.cli.evaluation.tasks import Case, Question

_WORDS = """
amber anchor ancient apron arrow attic badge barn barrel basket bay beach bell bitter blanket bottle brave bridge
broad broom bucket button cabin calm candle canyon carpet castle cave cellar chair chapel clever cliff clock coast
compass copper creek crimson crown curtain desert distant drum dusty eager early faint farm feather field fierce flag
flute forest frozen garden gentle glacier golden grove hammer harbor heavy helmet hidden hill hollow humble island
ivory jacket jolly jungle kettle kitchen ladder lake lantern lever library little lonely lucky magnet marble market
marsh meadow merry mill mirror misty mountain museum narrow needle noble ocean olive orchard paddle palace pale park
patient pencil pillow pond prairie proud quiet ranch rapid ribbon ridge river rope royal rusty saddle scarlet school
shovel silent silver sleepy smooth spoon station statue steep street sunny temple ticket tidy torch tower trumpet
valley velvet village wagon wallet wheel whistle wild wrench
"""
_ANSWER_TOKENS = 6  # A space, four digits and the end of the line.


def _is_value(value: str, answer: str) -> float:
    return float(answer.split()[:1] == [value])


def lookup_cases(count_tokens: Callable[[str], int], tokens: int, documents: int, questions: int) -> list[Case]:
    """Documents of at most `tokens` tokens. More documents or questions leave the first ones as they are."""
    cases, words = [], _WORDS.split()
    for seed in range(documents):
        chance, lines, room = random.Random(seed), [], tokens
        for number in chance.sample(range(len(words) ** 3), min(tokens, len(words) ** 3)):
            key = "_".join(words[number // len(words) ** place % len(words)] for place in range(3))
            value = str(chance.randrange(1000, 10_000))
            if (room := room - count_tokens(f"{key} = {value}\n")) < 0:
                break
            lines.append((key, value))
        asked = [
            Question(f"{key} =", None, _ANSWER_TOKENS, partial(_is_value, value), (value + "\n",))
            for key, value in chance.sample(lines, len(lines))[:questions]
        ]
        cases.append(Case("\n".join(f"{key} = {value}" for key, value in lines), asked))
    return cases
