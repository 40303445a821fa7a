import concurrent.futures

import pytest

from jaxrlhf import UserError
from jaxrlhf.verifiers import FinalAnswer, Length, Matches


@pytest.mark.parametrize(
    ("reply", "answer", "strict", "lenient"),
    [
        ("3 + 4 = 7\n#### 7", "Add them: 3 + 4.\n#### 7", 1, 1),
        ("#### $1,200.00 in all.\nThen 5 more lines.", "#### 1200", 1, 1),
        ("#### 12000", "#### 1,200", 0, 0),
        ("#### -3", "3", 0, 0),
        ("#### -$3", -3, 1, 1),
        ("#### 6\nNo, wait.\n#### 7", "7", 1, 1),
        ("#### 6 or 7", "7", 0, 0),
        ("#### 8\nor else 7", "7", 0, 0),
        (r"So \boxed{\frac{1}{2}}.", "0.5", 1, 1),
        (r"\boxed{\text{7 cats}}", r"\boxed{7}", 1, 1),
        (r"\boxed{7", "7", 0, 1),
        ("It is 10-3, so 7.", "7", 0, 1),
        ("7 is 10-3", "3", 0, 1),
        ("It is 0.7", "7", 0, 0),
        ("#### 1/0", "7", 0, 0),
        ("#### " + "9" * 9000, "7", 0, 0),
        ("#### Paris.", "paris", 1, 1),
        ("#### 0", 0, 1, 1),
        ("", "7", 0, 0),
        ("#### 7", None, None, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_final_answer(reply, answer, strict, lenient):
    assert FinalAnswer()([reply], answer=[answer]) == [strict]
    assert FinalAnswer("key", strict=False)([[{"role": "assistant", "content": reply}]], key=[answer]) == [lenient]


def test_symbolic_answers_in_a_thread_as_rewards_run():
    replies, answers = [r"\boxed{\sqrt{8}}", r"\boxed{x+1}", r"\boxed{x+2}"], [r"2\sqrt{2}", "1+x", "1+x"]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert pool.submit(FinalAnswer(symbolic=True), replies, answer=answers).result() == [1, 1, 0]
    assert FinalAnswer()(replies, answer=answers) == [0, 0, 0]


def test_matches_and_length():
    replies = ["<a>x\ny</a>\n", "so <a>x</a>", "none"]
    assert Matches("<a>.*</a>")(replies) == [1, 1, 0]
    assert Matches("<a>.*</a>", whole=True)(replies) == [1, 0, 0]
    assert Length(4)([[0] * size for size in (4, 3, 6, 20)]) == [1, 0.75, 0.5, 0]


def test_mistakes():
    for mistake in (lambda: Matches("("), lambda: Length(0), lambda: FinalAnswer()(["1"], solution=["1"])):
        with pytest.raises(UserError):
            mistake()
