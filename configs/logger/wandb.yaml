_target_: metriclab.experiments.dashboards.Wandb
project: metriclab
entity: null
group: null  # in a sweep, the sweep's name
name: null  # the run folder's name
mode: auto  # online if you are logged in, otherwise offline
log_model: false
