"""Which tokens stay of an input that is too long for a reward model. Each function gives their places."""

import numpy as np

from jaxrlhf.batching.prefixes import common_length


def without_start(length: int, opening: int, limit: int) -> list[int]:
    """The `opening` tokens, such as BOS or CLS, and the end."""
    opening = min(opening, limit - 1)
    return [*range(opening), *range(length - limit + opening, length)]


def without_longest(ids: list[int], frame: list[int], limit: int) -> list[int]:
    """`frame` is the same input with an empty completion. The tokens that close it stay, as the score is read there.

    The longer part is cut first. A completion loses its end. A prompt loses its middle, since its instructions and
    its question stand at its two ends.
    """
    whole = np.array(ids)
    empty = np.array(frame)
    prompt = common_length(whole, empty)
    closing = min(common_length(whole[prompt:][::-1], empty[prompt:][::-1]), limit)
    completion = len(ids) - prompt - closing
    room = limit - closing
    of_completion = min(completion, max(room - prompt, room // 2))
    of_prompt = min(prompt, room - of_completion)
    tail = of_prompt // 2
    return [
        *range(of_prompt - tail),
        *range(prompt - tail, prompt + of_completion),
        *range(len(ids) - closing, len(ids)),
    ]
