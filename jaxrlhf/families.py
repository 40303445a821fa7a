"""What it takes to add a model family. docs/how-to/families.md has an example."""

from jaxrlhf.hf.families import register
from jaxrlhf.hf.families.family import Family, in_layers
from jaxrlhf.hf.families.llama import LLAMA, llama_like, windows
from jaxrlhf.hf.settings import Settings
from jaxrlhf.models.architecture import Architecture

__all__ = ["LLAMA", "Architecture", "Family", "Settings", "in_layers", "llama_like", "register", "windows"]
