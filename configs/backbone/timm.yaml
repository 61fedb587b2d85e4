defaults: [_options, _self_]

name: ???  # any of timm's models, such as convnext_tiny or resnet50.a1_in1k
