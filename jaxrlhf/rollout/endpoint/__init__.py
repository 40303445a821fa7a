"""Serves a model on loopback through OpenAI's and Anthropic's HTTP interfaces."""
