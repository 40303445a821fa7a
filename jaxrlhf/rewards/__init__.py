"""Scores for samples: from models, functions, example answers and services."""
