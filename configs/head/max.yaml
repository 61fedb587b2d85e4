defaults: [whitening, _self_]

pooling: max
