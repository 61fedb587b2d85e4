defaults: [linear, _self_]

pooling: gem
