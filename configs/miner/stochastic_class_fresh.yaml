# As in the paper: the pooled classes are embedded anew each step, by the current model.
defaults: [stochastic_class, _self_]

features: fresh
lag: 1
