"""The part of a layer that takes each token alone: an MLP, or a mixture of experts."""
