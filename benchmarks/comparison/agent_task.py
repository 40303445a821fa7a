"""The agent workload's tool and questions. TRL's process imports this."""

import zlib

MODEL = "ibm-granite/granite-4.0-350m"
MAX_TURNS = 3
EPISODE_TOKENS = 192
NAMES = ["Ada", "Bo", "Cyrus", "Dina", "Emil", "Fay", "Gus", "Hana"]
QUESTIONS = [f"What is the code of {name}'s locker?" for name in NAMES]


def locker_code(name: str) -> str:
    """Gives the code of a person's locker.

    Args:
        name: The person.
    """
    return str(zlib.crc32(name.encode()) % 10_000)
