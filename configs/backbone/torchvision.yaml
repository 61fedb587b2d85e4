defaults: [_options, _self_]

library: torchvision
name: ???  # such as resnet50, or resnet50.IMAGENET1K_V1
