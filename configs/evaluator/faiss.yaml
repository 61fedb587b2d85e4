# Exact search with FAISS, or by a faster route with the same result where there is one.
_target_: metriclab.evaluation.Evaluator
ks: [1, 2, 4, 8]
metric: cosine
route: auto
extras: []
