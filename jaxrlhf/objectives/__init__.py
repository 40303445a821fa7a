"""Losses, advantages and KL as pure array functions. They know nothing of models, meshes or logging."""
