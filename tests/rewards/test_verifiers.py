import concurrent.futures
import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrlhf import UserError, config
from jaxrlhf.data.episode import Episode
from jaxrlhf.data.layouts import parse_row
from jaxrlhf.data.tokenizing import to_prompt
from jaxrlhf.verifiers import FinalAnswer, Length, Matches
from tests.data.helpers import seeded
from tests.data.stock import stock_tokenizer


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


@pytest.mark.parametrize("options", [{}, {"strict": False}, {"symbolic": True}])
@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        (r"\boxed{\sqrt{3}}", "3", 0),
        (r"\boxed{6\pi}", "6", 0),
        (r"\boxed{y^3}", "3", 0),
        (r"\boxed{\frac{\pi}{4}}", "4", 0),
        (r"\boxed{6!}", "6", 0),
        (r"\boxed{6x}", "6", 0),
        (r"\boxed{n < 9}", "9", 0),
        ("#### 8 billion", "8", 0),
        ("#### not 8", "8", 0),
        ("#### 8 or more", "8", 0),
        (r"\boxed{8 \text{ thousand}}", "8", 0),
        (r"\boxed{8 \text{ cm}}", r"8 \text{ km}", 0),
        (r"\boxed{- 6}", "6", 0),
        ("#### –6", "6", 0),
        ("#### Step 2: subtract\nThat leaves 40.", "2", 0),
        (r"<think>Is it \boxed{17}? I should look again", "17", 0),
        (r"<think>\boxed{17}</think> I make it 18.", "17", 0),
        ("We get \\boxed{17}.\n\n#### Review\nAll is well.", "17", 1),
        (r"<think>\boxed{16}</think> \boxed{17}", "17", 1),
        ("#### –6", "-6", 1),
        ("#### The answer is **17**", "17", 1),
        (r"\boxed{x = 17}", "17", 1),
        (r"\boxed{0.25}", r"\frac{1}{4}", 1),
        (r"\boxed{\tfrac{1}{4}}", r"\frac14", 1),
        (r"\boxed{\frac{-3}{4}}", "-0.75", 1),
        (r"\boxed{25,\!000}", "25000", 1),
        (r"\boxed{30 \text{ m}^2}", "30", 1),
        (r"\boxed{90^\circ}", "90", 1),
        (r"\boxed{\text{(C)}}", "C", 1),
        (r"\boxed{\left(3,4\right)}", "(3, 4)", 1),
        ("#### 0.000002", 2e-06, 1),
        ("#### 17", ["seventeen", "17"], 1),
        ("#### 18", ["seventeen", "17"], 0),
        ("#### 17", {"style": "rule", "ground_truth": "17"}, 1),
    ],
)
def test_only_the_whole_final_answer_counts(reply, answer, right, options):
    assert FinalAnswer(**options)([reply], answer=[answer]) == [right]


ATOMS = st.sampled_from(["1", "2", "3", "12", "0.5", "x", "y", r"\pi"])
FORMS = ["{a} + {b}", "{a} - {b}", r"\frac{{{a}}}{{{b}}}", r"\sqrt{{{a}}}", "({a})^{{{b}}}", "-({a})", r"{a} \cdot {b}"]
WRAPPINGS = ["{a}", "{a} million", "x > {a}", "({a}, {b})", "{a} or {b}", r"\pm {a}", "{a}x", "({a})!", r"\log {a}"]


def combined(forms, parts):
    return st.builds(lambda form, a, b: form.format(a=a, b=b), st.sampled_from(forms), parts, ATOMS)


def value_of(latex):
    """At an arbitrary point, by Python's own arithmetic."""
    for _ in range(4):
        latex = re.sub(r"\\frac\{([^{}]*)\}\{([^{}]*)\}", r"((\1)/(\2))", latex)
        latex = re.sub(r"\^\{([^{}]*)\}", r"**(\1)", re.sub(r"\\sqrt\{([^{}]*)\}", r"((\1)**0.5)", latex))
    return complex(eval(latex.replace(r"\cdot", "*").replace("\\", ""), {"x": 1.2345, "y": 2.71, "pi": math.pi}))


@pytest.mark.parametrize(("symbolic", "examples"), [(False, 1500), (True, 150)])
def test_different_expressions_never_score(symbolic, examples):
    expressions = ATOMS | combined(FORMS, ATOMS) | combined(FORMS, combined(FORMS, ATOMS))

    @settings(seeded, max_examples=examples)
    @given(expressions, expressions, st.sampled_from(WRAPPINGS), st.sampled_from([r"\boxed{{{}}}", "#### {}"]))
    def check(reference, other, wrapping, mark):
        verifier = FinalAnswer(symbolic=symbolic)
        assert verifier([mark.format(reference)], answer=[reference]) == [1]
        if abs(value_of(reference) - value_of(other)) > 1e-9:
            assert verifier([mark.format(other)], answer=[reference]) == [0]
        if wrapping != "{a}" and reference in ("3", "12", "0.5"):
            assert verifier([mark.format(wrapping.format(a=reference, b="7"))], answer=[reference]) == [0]

    check()


@pytest.mark.parametrize(("name", "opened"), [("deepseek_r1_distill", ""), ("qwen3", "<think>\n")])
def test_a_format_reward_sees_the_reasoning_tag_whoever_wrote_it(name, opened):
    tokenizer = stock_tokenizer(name)
    prompt = to_prompt(parse_row({"prompt": "2 + 2?"}), config.Source("rows"), tokenizer)
    ids = [*tokenizer.encode(f"{opened}Add.\n</think>\n\n#### 4"), *tokenizer.turn_end_ids()]
    (episode := Episode(prompt, ids)).end("stop", tokenizer, ids[-1:])
    assert episode.completion == "<think>\nAdd.\n</think>\n\n#### 4"
