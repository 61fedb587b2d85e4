defaults: [linear, _self_]

pooling: max
