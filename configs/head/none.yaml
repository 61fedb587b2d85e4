# No head: the backbone gives the embeddings.
_target_: torch.nn.Identity
