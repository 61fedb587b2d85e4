"""Probes the backbones that a plan could use, as far as the time allows."""

import math
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from metriclab.errors import InputError
from metriclab.experiments.planner.clock import Clock
from metriclab.experiments.planner.probes import Probes
from metriclab.experiments.planner.recipes import PROBE_SIZE, REFERENCE, Candidate, Conditions, best_recipe
from metriclab.experiments.settings import DEFAULT_BACKBONE, Settings
from metriclab.models.backbone import DownloadError
from metriclab.models.embedder import Encoder

SMALL = DEFAULT_BACKBONE, "vit_small_patch14_reg4_dinov2.lvd142m"  # without registers, and with them
BASE = "vit_base_patch14_dinov2.lvd142m", "vit_base_patch14_reg4_dinov2.lvd142m"
OFFLINE = "resnet50.tv_in1k", "resnet18.tv_in1k", "mobilenetv3_large_100.ra_in1k"  # if no DINOv2 is at hand
_BASE_COST, _BASE_GAIN = 3.7, 4.0  # times the small one's; the points that its probe is expected to add
_MARGIN = 2.0  # points by which a probe must favour registers: less is noise
_PROBING = 0.12  # the largest fraction of the time that goes to probes after the first
_LARGER = 168


@dataclass
class Shortlist:
    """The backbones that have been probed. Unless the choice `is_open`, that is the user's own alone."""

    settings: Settings
    probes: Probes
    clock: Clock
    is_open: bool
    candidates: list[Candidate] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)  # could not be downloaded

    def start(self, given: Conditions) -> Conditions:
        """Probe the first backbone that can be had. If none can, the error is the default's."""
        assert self.settings.backbone
        names = (*SMALL, *BASE, *OFFLINE) if self.is_open else ()
        loaded = ((name, encoder) for name in names if (encoder := self._if_available(name, given)))
        own = self.settings.backbone.name
        name, self.encoder = next(loaded, None) or (own, self._load(own, given))
        decode, middle_to_end = self._probe(name, self.encoder)
        given = replace(given, decode=decode) if self.clock.limit else given
        if not self.candidates[0].depth:
            given = replace(given, sizes=tuple(size for size in given.sizes if self._takes(size)))
        return replace(given, middle_to_end=middle_to_end) if middle_to_end else given

    def widen(self, given: Conditions, seconds: float) -> Conditions:
        """Make the further probes that a run of `seconds` would repay, the most telling first."""
        first = self.candidates[0]
        if not (first.depth and first.score):
            return given
        spare = _PROBING * seconds / (first.seconds * (len(self.probes.samples) + 120))  # in such probes
        others = self.is_open and first.name == SMALL[0]
        # Registers have helped only with photos like those of the pretraining, so elsewhere they can wait.
        if others and spare >= (1 if given.domain_shift < 0.3 else 8):
            self._try(SMALL[1], given)
            spare -= 1
        if "data.image_size" not in given.user_settings and spare >= 4:
            size = _LARGER // first.patch * first.patch
            larger = self.probes.score_at(self.encoder, size)
            slope = (larger - first.score) / math.log2(size / PROBE_SIZE)
            given, spare = replace(given, size_gain=min(max(6 + 0.6 * slope, 6), 16)), spare - 2.2
            self.findings.append(f"{first.name} scores {larger:.1f} at {size} px.")
        best = max(self.candidates, key=lambda candidate: candidate.score)
        hoped = replace(best, seconds=_BASE_COST * first.seconds, score=best.score + _BASE_GAIN, width=768)
        if others and spare >= _BASE_COST and best_recipe([best, hoped], given, seconds)[0].backbone == hoped:
            for name in BASE[:: 1 if best is first else -1][: int(spare / _BASE_COST)]:
                self._try(name, given)
        return given

    @cached_property
    def flips_hurt(self) -> bool:
        """Whether mirror images are any harder to match. Pretraining has hidden most of the difference."""
        size = PROBE_SIZE if self.candidates[0].depth else self.encoder.spec.preprocessing.size
        plain = self.candidates[0].score or self.probes.score_at(self.encoder, size)
        mirrored = self.probes.score_at(self.encoder, size, mirror=True)
        self.findings.append(f"With half of the photos mirrored, {plain:.1f} becomes {mirrored:.1f}.")
        return mirrored < 0.98 * plain

    def report(self, given: Conditions) -> list[str]:
        """The plan's reasons."""
        photos = f"{len(self.probes.samples)} training and validation photos"
        lines = [f"Probes of {photos}, as MAP@R after whitening:"] * bool(self.findings)
        lines += [f"  {finding}" for finding in self.findings]
        if self.candidates[0].score and given.domain_shift < 0.3:
            lines.append(
                "The network's last blocks suit these photos, which speaks for training few, gently."
            )
        elif self.candidates[0].score:
            lines.append(
                "The network's last blocks add little for these photos, which speaks for training many."
            )
        if self.absent:
            lines.append(
                f"{self.absent[0]} could not be downloaded, so the choice is among the weights at hand."
            )
        return lines

    def _try(self, name: str, given: Conditions) -> None:
        if encoder := self._if_available(name, given):
            self._probe(name, encoder)

    def _probe(self, name: str, encoder: Encoder) -> tuple[float, float | None]:
        """Add a candidate. Returns the seconds to decode a photo, and `Conditions.middle_to_end`."""
        assert self.settings.backbone
        found, middle_to_end = self.probes.look_at(name, encoder, not self.settings.backbone.from_scratch)
        decode = self.probes.decode_seconds(encoder)
        seconds = max(found.seconds - decode, found.seconds / 10, 1e-6)
        if not self.clock.limit:
            seconds = REFERENCE.seconds * (_BASE_COST if name in BASE else 1)
        if found.score:
            middle = (
                "" if self.candidates else f", and {(middle_to_end or 0) * found.score:.1f} in its middle"
            )
            self.findings.append(f"{name} scores {found.score:.1f} at {PROBE_SIZE} px{middle}.")
        handicap = _MARGIN * (name in (SMALL[1], BASE[1]) and bool(self.candidates))
        self.candidates.append(replace(found, seconds=seconds, score=found.score - handicap))
        return decode, middle_to_end

    def _takes(self, size: int) -> bool:
        with suppress(InputError):
            return self.encoder.probe(size, "") is not None
        return False

    def _if_available(self, name: str, given: Conditions) -> Encoder | None:
        """After one download has failed, no other is tried."""
        if not self.absent or is_downloaded(name):
            with suppress(DownloadError):
                return self._load(name, given)
        self.absent.append(name)
        return None

    def _load(self, name: str, given: Conditions) -> Encoder:
        backbone, data = self.settings.backbone, self.settings.data
        assert backbone
        named = backbone if name == backbone.name else replace(backbone, name=name)
        with nullcontext() if backbone.from_scratch or is_downloaded(name) else self.clock.paused():
            return named.encoder("native", given.size, data.resize, revision=data.revision)


def is_downloaded(name: str) -> bool:
    """Whether timm has the weights of this name on this machine."""
    import timm
    from huggingface_hub import try_to_load_from_cache

    repository = getattr(timm.get_pretrained_cfg(name), "hf_hub_id", None) if timm.is_model(name) else None
    return bool(repository) and isinstance(try_to_load_from_cache(str(repository), "model.safetensors"), str)
