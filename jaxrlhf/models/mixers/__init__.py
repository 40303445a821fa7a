"""The part of a layer in which a token sees others: attention, or the gated delta rule."""
