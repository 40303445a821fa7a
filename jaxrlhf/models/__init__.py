"""The networks, in Flax NNX. They are described by shape first, and bound to weights inside a program."""
