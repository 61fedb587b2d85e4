defaults: [whitening, _self_]

pooling: avg_max
