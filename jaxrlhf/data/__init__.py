"""From files to conversations to tokens to packed rows. Nothing here imports JAX."""
