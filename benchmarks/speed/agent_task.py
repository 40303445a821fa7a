"""The agent workload's tool and questions. Every tool's Python imports this."""

import zlib

MODEL, MAX_TURNS, EPISODE_TOKENS = "ibm-granite/granite-4.0-350m", 3, 192
NAMES = ["Ada", "Bo", "Cyrus", "Dina", "Emil", "Fay", "Gus", "Hana"]
QUESTIONS = [f"What is the code of {name}'s locker?" for name in NAMES]


def locker_code(name: str) -> str:
    """Gives the code of a person's locker.

    Args:
        name: The person.
    """
    return str(zlib.crc32(name.encode()) % 10_000)
