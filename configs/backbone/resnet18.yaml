defaults: [_options, _self_]

name: resnet18.tv_in1k
