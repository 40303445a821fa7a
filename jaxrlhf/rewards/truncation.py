"""Which tokens stay of an input that is too long for a reward model. Each function gives their places."""


def without_start(length: int, opening: int, limit: int) -> list[int]:
    """The `opening` tokens, such as BOS or CLS, and the end."""
    opening = min(opening, limit - 1)
    return [*range(opening), *range(length - limit + opening, length)]


def without_longest(ids: list[int], frame: list[int], limit: int) -> list[int]:
    """`frame` is the same input with an empty completion. The tokens that close it stay, as the score is read there.

    The longer part is cut first. A completion loses its end. A prompt loses its middle, since its instructions and
    its question stand at its two ends.
    """
    prompt = _shared_length(ids, frame)
    closing = min(_shared_length(ids[prompt:][::-1], frame[prompt:][::-1]), limit)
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


def _shared_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (one, other) in pairs if one != other), min(len(first), len(second)))
