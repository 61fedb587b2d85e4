defaults: [linear, _self_]

pooling: avg
