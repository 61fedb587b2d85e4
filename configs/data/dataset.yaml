# A torch Dataset of (input, label), or a MetricDataModule, that _target_ returns.
_target_: ???
