_target_: metriclab.experiments.dashboards.Wandb
project: null  # WANDB_PROJECT, or else metriclab
entity: null
group: null  # in a sweep, the sweep's name
name: null  # the run folder's name
tags: null
notes: null
mode: auto  # online if you are logged in, otherwise offline
log_model: false
log_pictures: false  # upload thumbnails of some queries with their neighbours
settings: {}  # for wandb.Settings, as in +logger.settings.disable_git=true
