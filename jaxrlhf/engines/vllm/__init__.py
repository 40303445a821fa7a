"""Generation on vLLM servers, over HTTP. Nothing here imports vLLM or PyTorch into the trainer."""
