"""How far bfloat16 may be from float32."""

import math

import numpy as np

# bfloat16 keeps 8 bits, so one rounding changes a value by at most 2**-8 of itself. Between the input and a gradient,
# each of the two layers rounds 7 weights, about 15 activations and as many cotangents, and embedding and head about 6.
# Independent errors add as squares. Their typical size is 0.4 of the most, which leaves the room for their growth.
ROUNDINGS = 2 * (7 + 15 + 15) + 6
BFLOAT16_TOLERANCE = 2**-8 * math.sqrt(ROUNDINGS)  # 3.5% of a gradient's norm.


def relative_error(gradients, plain):
    """The larger of the actor's and the critic's: the error's norm over the gradient's."""

    def error(ours, theirs):
        ours, theirs = (np.concatenate([side[name].ravel() for name in theirs]) for side in (ours, theirs))
        return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)

    return max(error(found, getattr(plain, role).gradients[0]) for role, [found] in gradients.items())
