# The class stage alone: the batch is drawn from whole classes near the anchors.
defaults: [stochastic_class, _self_]

beta: null
search: null
