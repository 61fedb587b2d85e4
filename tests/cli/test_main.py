import pkgutil

from metriclab.cli import commands
from metriclab.cli.main import COMMANDS


def test_every_command_is_offered():
    assert sorted(COMMANDS) == [module.name for module in pkgutil.iter_modules(commands.__path__)]
