"""Models in training and frozen ones, with the verbs from which algorithms are written."""
