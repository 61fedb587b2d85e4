"""Lightning loggers for a run. One that a config names never ends the run by failing."""

import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from pytorch_lightning.loggers import Logger, WandbLogger

from metriclab.console import say
from metriclab.errors import InputError
from metriclab.experiments.components import build, locate, signature_of
from metriclab.experiments.lightning import as_list, require_instance
from metriclab.reports.pictures import retrieval_picture
from metriclab.runs.config import flatten
from metriclab.runs.folder import RunFolder


class Wandb(WandbLogger):
    """A wandb run of its own for the run in `save_dir`. It never prompts, and keeps its id when resumed.

    Args:
        save_dir: The run's folder, which a run fills in.
        project: The wandb project. The default is `WANDB_PROJECT`, or else "metriclab".
        entity: The user or team that owns the project.
        group: The wandb group. A sweep fills in its folder's name.
        name: The run's name in wandb. The default is its folder's.
        tags: The run's tags.
        notes: The run's description.
        mode: "auto" and "online" log online if there is a key, and otherwise offline.
        log_model: Upload the finished model as an artifact.
        log_pictures: Upload a picture of some queries and their neighbours, which shows your photos.
        settings: A `wandb.Settings`, or a dictionary of its arguments.
        job_type: The run's job type in wandb.
    """

    def __init__(
        self,
        save_dir: str,
        project: str | None = None,
        entity: str | None = None,
        group: str | None = None,
        name: str | None = None,
        tags: list[str] | None = None,
        notes: str | None = None,
        mode: Literal["auto", "online", "offline", "disabled"] = "auto",
        log_model: bool = False,
        log_pictures: bool = False,
        settings: Any = None,
        job_type: str | None = None,
    ) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self.folder = RunFolder(Path(save_dir))
        self.uploads_model, self.uploads_pictures = log_model, log_pictures
        if not isinstance(settings, wandb.Settings):
            quiet: dict[str, Any] = {"silent": True, "console": "off"}
            settings = wandb.Settings(**quiet | (settings or {}))
        chosen: Any = os.environ.get("WANDB_MODE", "auto") if mode == "auto" else mode
        if chosen in ("auto", "online"):
            chosen = "online" if wandb.login(prompt=False, verify=False) else "offline"
        run = wandb.init(
            project=project or os.environ.get("WANDB_PROJECT", "metriclab"),
            entity=entity,
            group=group,
            job_type=job_type,
            name=name or self.folder.path.resolve().name,
            tags=tags,
            notes=notes,
            id=os.environ["WANDB_RUN_ID"] if "WANDB_SWEEP_ID" in os.environ else self.folder.record()["id"],
            resume="allow",
            reinit="create_new",  # a run that the user has open stays theirs
            dir=save_dir,
            config=self.folder.config(),
            mode=chosen,
            settings=settings,
        )
        run.define_metric("*", step_metric="trainer/global_step")  # wandb's own axis drops repeated steps
        super().__init__(experiment=run, save_dir=save_dir)
        if chosen == "offline":
            files = f"{shlex.quote(save_dir)}/wandb/offline-*"
            say(f"wandb is offline. To upload this run: wandb login && wandb sync {files}")
        elif chosen == "online":
            say(f"wandb: {run.url}")

    def finish(self) -> None:
        """Record the results, if there are any, and close the wandb run."""
        import wandb

        run, folder = self.experiment, self.folder
        try:
            if folder.finished:
                run.summary.update(final_scores(folder))
            if folder.finished and self.uploads_pictures and (picture := retrieval_picture(folder)):
                run.log({"retrieval": wandb.Image(picture)})
            if folder.finished and self.uploads_model:
                model = wandb.Artifact(f"model-{run.id}", type="model")
                for path in folder.path.glob("model.*"):
                    model.add_file(str(path))
                run.log_artifact(model)
        finally:
            run.finish(exit_code=int(not folder.finished))


def final_scores(folder: RunFolder) -> dict[str, float]:
    metrics = folder.metrics()
    parts = {"best_val": metrics["val"], "test": metrics["test"], "baseline": metrics["baseline"]}
    scores = flatten({"best_step": metrics["step"]} | parts).items()
    return {name.replace(".", "/", 1): value for name, value in scores if isinstance(value, int | float)}


@contextmanager
def loggers_for(node: Any, folder: RunFolder) -> Iterator[list[Logger]]:
    """The loggers that `node` names or is, which get the config now and the final scores at the end."""
    failed: set[int] = set()

    def forgiving(action: Callable[..., Any], key: object) -> Callable[..., Any]:
        def attempt(*args: Any, **kwargs: Any) -> Any:
            try:
                return action(*args, **kwargs)
            except InputError:
                raise
            except Exception as error:
                if id(key) not in failed:
                    say(f"The dashboard failed ({error}). The run goes on; see {folder.curves_file}.")
                failed.add(id(key))

        return attempt

    loggers = []
    for each in as_list(node):
        logger = each
        if isinstance(each, dict):
            takes_folder = "save_dir" in signature_of(locate(each, "logger"))[0]
            place = {"save_dir": str(folder.path)} if takes_folder else {}
            if (logger := forgiving(build, each)(each, "logger", **place)) is None:
                continue
            logger.log_metrics = forgiving(logger.log_metrics, logger)
        loggers.append(require_instance(logger, Logger, "logger"))
    for logger in loggers:
        if not isinstance(logger, Wandb):
            forgiving(logger.log_hyperparams, logger)(folder.config())
    try:
        yield loggers
    finally:
        for logger in loggers:
            forgiving(_finish, logger)(logger, folder)


def _finish(logger: Logger, folder: RunFolder) -> None:
    if isinstance(logger, Wandb):
        logger.finish()
    elif folder.finished:
        logger.log_metrics(final_scores(folder), int(folder.curves()[-1]["step"]))
        logger.finalize("success")
