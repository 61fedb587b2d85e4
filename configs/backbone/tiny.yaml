defaults: [_options, _self_]

library: metriclab
name: tiny
pretrained: false
