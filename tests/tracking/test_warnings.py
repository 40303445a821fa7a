import pytest

from jaxrlhf.tracking.warnings import Watch

HEALTHY = {
    "kl/mean": 4.0,
    "completion/length": 20,
    "completion/finished": 0.9,
    "actor/entropy": 2.0,
    "groups/no_signal": 0.2,
}


def warnings_for(lines):
    watch = Watch()
    return [warning for line in lines for warning in watch.add(HEALTHY | line)]


@pytest.mark.parametrize(
    ("sign", "words"),
    [
        ({"kl/mean": 25.0}, "KL is running away"),
        ({"kl/mean": -0.5}, "KL stays negative"),
        ({"actor/entropy": 0.1}, "Entropy has collapsed from 2.00 to 0.10"),
        ({"completion/finished": 0.2}, "(80%) are cut off"),
        ({"groups/no_signal": 0.75}, "(75%) all replies get the same reward"),
    ],
)
def test_a_lasting_sign_warns_once_and_a_passing_one_never(sign, words):
    [warning] = warnings_for([{}] * 5 + [sign] * 20)
    assert words in warning
    assert not warnings_for([{}] * 5 + [sign] * 2 + [{}] * 5)
