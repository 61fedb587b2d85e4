# The distance between the embeddings at unit length, which ranks as their cosine does.
