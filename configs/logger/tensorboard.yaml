_target_: metriclab.experiments.dashboards.TensorBoard
