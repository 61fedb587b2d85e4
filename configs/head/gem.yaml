defaults: [whitening, _self_]

pooling: gem
