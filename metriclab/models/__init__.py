"""Images in, embeddings out: backbones, pooling and heads."""
