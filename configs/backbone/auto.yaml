# One of four DINOv2 models, chosen by probes of the data, with the settings that suit it.
defaults: [_options, _self_]

name: auto
