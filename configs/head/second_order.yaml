defaults: [linear, _self_]

pooling: second_order
