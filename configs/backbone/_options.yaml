# What all backbones share.
_target_: metriclab.models.backbone.Backbone
library: timm
pretrained: true
weights: null  # a local file, in place of the download
frozen: false  # train the head alone
train_blocks: null  # train only this many of the last blocks
drop_tokens: 0.0  # the share of a transformer's patches that its trained blocks go without in training
freeze_batch_norm: auto  # frozen, unless the network starts from scratch
