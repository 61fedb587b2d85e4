_target_: metriclab.MetricModule
