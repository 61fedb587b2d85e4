"""Probes the backbones that a plan could use, and describes the situation that the plan is for."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property

from metriclab.errors import InputError
from metriclab.experiments.planner.clock import Clock
from metriclab.experiments.planner.probes import Probes
from metriclab.experiments.planner.recipes import PROBE_SIZE, REFERENCE, Candidate, Situation, best_recipe
from metriclab.experiments.settings import DEFAULT_BACKBONE, Settings
from metriclab.models.embedder import Encoder

SMALL = DEFAULT_BACKBONE, "vit_small_patch14_reg4_dinov2.lvd142m"  # without registers, and with them
BASE = "vit_base_patch14_dinov2.lvd142m", "vit_base_patch14_reg4_dinov2.lvd142m"
_OFFLINE = "resnet50.tv_in1k", "resnet18.tv_in1k", "mobilenetv3_large_100.ra_in1k"
_BASE_COST, _BASE_GAIN = 3.7, 4.0  # times the small one's; the points that it is expected to add
_MARGIN = 2.0  # points by which a probe must favour registers: less is noise
_PROBING = 0.12  # the most of the time that goes to probes beyond the first
_LARGER = 168


@dataclass
class Search:
    """The backbones that have been probed, and what there is to say of them."""

    settings: Settings
    probes: Probes
    clock: Clock
    candidates: list[Candidate] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)  # could not be downloaded

    def start(self, names: tuple[str, ...], given: Situation) -> Situation:
        """Probe the first of `names` that can be had."""
        loaded = ((name, self._load(name, given, n == len(names))) for n, name in enumerate(names, 1))
        name, self.encoder = next((name, encoder) for name, encoder in loaded if encoder)
        decode = self.probes.decode_seconds(self.encoder)
        given = replace(given, decode=decode) if self.clock.limit else given
        if novelty := self._probe(name, self.encoder, decode):
            given = replace(given, novelty=novelty)
        return given

    def widen(self, given: Situation, seconds: float, choose_backbone: bool) -> Situation:
        """Make the further probes that `seconds` of a run would repay, the most telling first."""
        first = self.candidates[0]
        if not (first.depth and first.score):
            return given
        spare, each = _PROBING * seconds, first.seconds * (len(self.probes.samples) + 120)

        def affords(cost: float) -> bool:
            nonlocal spare
            if fits := cost * each <= spare:
                spare -= cost * each
            return fits

        others = choose_backbone and first.name == SMALL[0]
        # Registers have helped only with photos like those of the pretraining, so elsewhere they can wait.
        if others and (given.far < 0.4 or each < spare / 8) and affords(1):
            self._try(SMALL[1], given)
        if "data.image_size" not in given.fixed and each < spare / 4 and affords(2.2):
            larger = self.probes.score_at(self.encoder, _LARGER)
            slope = (larger - first.score) / math.log2(_LARGER / PROBE_SIZE)
            given = replace(given, size_gain=min(max(6 + 0.6 * slope, 6), 16))
            self.reasons.append(f"{first.name} scores {larger:.1f} at {_LARGER} px.")
        best = max(self.candidates, key=lambda candidate: candidate.score)
        hoped = replace(best, seconds=_BASE_COST * first.seconds, score=best.score + _BASE_GAIN, width=768)
        if others and (chosen := best_recipe([best, hoped], given, seconds)) and chosen[0].backbone == hoped:
            for name in BASE[:: 1 if best is first else -1]:
                if affords(_BASE_COST):
                    self._try(name, given)
        return given

    @cached_property
    def mirror_matters(self) -> bool:
        """Whether mirror images are any harder to match. Pretraining has hidden most of the difference."""
        size = PROBE_SIZE if self.candidates[0].depth else self.encoder.spec.preprocessing.size
        plain = self.candidates[0].score or self.probes.score_at(self.encoder, size)
        mirrored = self.probes.score_at(self.encoder, size, mirror=True)
        self.reasons.append(f"With half of the photos mirrored, {plain:.1f} becomes {mirrored:.1f}.")
        return mirrored < 0.98 * plain

    def report(self) -> list[str]:
        photos = f"{len(self.probes.samples)} training and validation photos"
        lines = [f"Probes, as whitened MAP@R of {photos} at {PROBE_SIZE} px:"] * bool(self.reasons)
        lines += [f"  {reason}" for reason in self.reasons]
        if self.absent:
            lines.append(
                f"{self.absent[0]} could not be downloaded, so the choice is among the weights at hand."
            )
        return lines

    def _try(self, name: str, given: Situation) -> None:
        if encoder := self._load(name, given):
            self._probe(name, encoder, self.probes.decode_seconds(encoder))

    def _probe(self, name: str, encoder: Encoder, decode: float) -> float | None:
        assert self.settings.backbone
        found, novelty = self.probes.look_at(name, encoder, not self.settings.backbone.from_scratch)
        seconds = max(found.seconds - decode, found.seconds / 10)
        if not self.clock.limit:
            seconds = REFERENCE.seconds * (_BASE_COST if name in BASE else 1)
        if found.score:
            middle = (
                f", and {novelty * found.score:.1f} in its middle" if novelty and not self.candidates else ""
            )
            self.reasons.append(f"{name} scores {found.score:.1f}{middle}.")
        handicap = _MARGIN * (name in (SMALL[1], BASE[1]) and bool(self.candidates))
        self.candidates.append(replace(found, seconds=seconds, score=found.score - handicap))
        return novelty

    def _load(self, name: str, given: Situation, is_last: bool = False) -> Encoder | None:
        """After one download has failed, no other is tried."""
        backbone, data, at_hand = self.settings.backbone, self.settings.data, is_downloaded(name)
        assert backbone
        if self.absent and not at_hand and not is_last:
            self.absent.append(name)
            return None
        try:
            with nullcontext() if at_hand or backbone.from_scratch else self.clock.paused():
                named = backbone if name == backbone.name else replace(backbone, name=name)
                return named.encoder("native", given.size, data.resize, revision=data.revision)
        except InputError:
            if is_last:
                raise
            self.absent.append(name)
            return None


def first_choices() -> tuple[str, ...]:
    """The default comes last again, so that its error is the one that is shown."""
    return *SMALL, *BASE, *_OFFLINE, SMALL[0]


def is_downloaded(name: str) -> bool:
    import timm
    from huggingface_hub import try_to_load_from_cache

    repository = timm.get_pretrained_cfg(name).hf_hub_id if name in timm.list_pretrained() else None
    return bool(repository) and isinstance(try_to_load_from_cache(repository, "model.safetensors"), str)
