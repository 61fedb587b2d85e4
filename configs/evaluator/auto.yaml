# Exact search by the fastest route. On macOS it never loads FAISS.
_target_: metriclab.evaluation.Evaluator
ks: [1, 2, 4, 8]
metric: cosine
route: auto
# The rest applies to the final scores only, not to validation during training.
extras: []  # any of map, mrr, nmi, knn, forest
fars: []  # false-accept rates, such as 0.001, at which to give the true-accept rate
bootstrap: 0  # resamples of the classes for 95% intervals
probe_fraction: 0.5
seed: 0
rerank: null  # k_reciprocal or query_expansion: adds reranked_ scores beside the plain ones
k1: null  # for k_reciprocal; null is 20, 6 and 0.3, as in the paper
k2: null
lambda_value: null
qe_k: null  # for query_expansion; null is 10 neighbours, weighted by similarity to the power 3
qe_alpha: null
