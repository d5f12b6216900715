"""The table of systems, and the settings that a run of one gets."""

import difflib
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from mmt_models.engine.files import StrPath
from mmt_models.engine.record import RunRecord
from mmt_models.engine.settings import (
    RUN_TIME_KEYS,
    MaskingSettings,
    PictureDropoutSettings,
    Recipe,
    TrainingSettings,
    built_in_recipes,
    make_recipe,
    read_toml,
)
from mmt_models.engine.text import SentencePiece
from mmt_models.models import latent
from mmt_models.models.base import KINDS, DataSpec, Model
from mmt_models.models.baselines.deliberation import Deliberation, DeliberationSettings
from mmt_models.models.baselines.fusion_conv import FusionConv
from mmt_models.models.baselines.huang import ParallelPasses
from mmt_models.models.baselines.imagination import Imagination, ImaginationSettings
from mmt_models.models.baselines.latent_mmt import LatentMMT, LatentMMTSettings
from mmt_models.models.baselines.stochastic_attention import StochasticAttention, StochasticSettings
from mmt_models.models.baselines.trg_mul import TargetMultiplication
from mmt_models.models.dccn import DCCN, PictureReader, PlacementSettings, reader_choice
from mmt_models.models.errors import UserError
from mmt_models.models.pretrained.model import AdaptedTranslator, AdapterSettings
from mmt_models.models.pretrained.tokenizer import PretrainedTokenizer
from mmt_models.models.readers import AttentionSettings, CrossAttentionReader, Reader
from mmt_models.models.recurrent import RecurrentModel, RecurrentSettings
from mmt_models.models.search import SearchSettings
from mmt_models.models.settings import Part, Settings, keys_of, resolve, section
from mmt_models.models.sublayers import PLACES, MultimodalTransformer
from mmt_models.models.tokenizer import Tokenizer
from mmt_models.models.transformer import Transformer, TransformerSettings

Parts = Callable[[Settings, Sequence[str]], Iterable[Part]]  # from the settings and `reads`


@dataclass(frozen=True)
class System:
    """One value of `--model`. `add_system` describes the fields."""

    name: str
    build: Callable[[Settings, DataSpec], Model]
    family: str  # the system at the root of its bases; it can start from any run of that family
    settings: tuple[type, ...] = ()
    parts: Parts = lambda settings, reads: ()
    preset: Settings = field(default_factory=dict)
    recipes: Mapping[str, Recipe] = field(default_factory=dict)
    reads: tuple[str, ...] = ()
    also_reads: Sequence[Sequence[str]] = ()
    translates_with_pictures: bool = True
    tokenizer: type[Tokenizer] = SentencePiece
    starts_from: str | None = None
    plugin: str | None = None  # the name of the user's file that added it

    def model_parts(self, values: Settings) -> list[Part]:
        fixed = self.tokenizer.settings_class, *self.settings
        return [*((kind,) for kind in fixed), *self.parts(values, self.reads)]

    def sections(self, values: Settings) -> list[type]:
        transforms = MaskingSettings, *([PictureDropoutSettings] if self.reads else [])
        return [TrainingSettings, *transforms, SearchSettings, *chain(*self.model_parts(values))]

    def resolve(self, values: Settings) -> dict[str, Any]:
        """Every setting that has an effect, with its value there or else its default."""
        settings = resolve(self.sections(values), values)
        if settings["optimizer"] != "adamw":
            del settings["beta2"]
        if not (self.reads and self.translates_with_pictures):
            del settings["guidance"]
        base = SYSTEMS.get(self.family, self)
        if "guidance" not in settings or base.reads or base.tokenizer is not self.tokenizer:
            del settings["text_stage"]
        return settings

    def accepts(self, kinds: Iterable[str]) -> bool:
        return sorted(kinds) in map(sorted, (self.reads, *self.also_reads))

    def check_kinds(
        self, given: Collection[str], trained_on: Collection[str] | None = None
    ) -> None:
        """Refuses other kinds of feature than it reads, or than a run of it was trained on."""
        if self.accepts(given) if trained_on is None else set(given) == set(trained_on):
            return
        wanted, found = (" and ".join(kinds) or "no" for kinds in (trained_on or self.reads, given))
        family = [system for system in SYSTEMS.values() if system.family == self.family]
        fitting = [system.name for system in family if set(system.reads) == set(given)]
        raise UserError(
            f"{self.name} reads {wanted} features, but --features gives {found} features. Change "
            "--features" + (f", or train the model {fitting[0]}." if fitting else ".")
        )

    def recipe(self, name: StrPath) -> Recipe:
        """One of its own, or a TOML file."""
        if (path := Path(name)).suffix.lower() == ".toml":
            recipe = make_recipe(path.name, read_toml(path), self.recipes)
        elif str(name) in self.recipes:
            recipe = self.recipes[str(name)]
        else:
            raise UserError(
                f"{self.name} has no recipe {name}. Give a .toml file or one of its recipes: "
                f"{', '.join(self.recipes)}."
            )
        ours = keys_of(*self.sections(recipe.values(self.name, is_fine_tuning=False)))
        for layer in recipe.layers:
            keys = chain(layer.settings, layer.fine_tuning, *layer.models.values())
            check_known((key for key in keys if key not in ours), f" in the recipe {name}")
            for model in layer.models:
                find_system(model)
        return recipe


SYSTEMS: dict[str, System] = {}


def add_system(
    name: str,
    build: Callable[[Settings, DataSpec], Model],
    *,
    base: str | None = None,
    settings: Sequence[type] = (),
    parts: Parts | None = None,
    preset: Settings | None = None,
    recipes: Mapping[str, Mapping[str, Any]] | None = None,
    reads: Sequence[str] | None = None,
    also_reads: Sequence[Sequence[str]] | None = None,
    translates_with_pictures: bool | None = None,
    tokenizer: type[Tokenizer] | None = None,
    starts_from: str | None = None,
) -> None:
    """Makes `name` a value of `--model`. `build(settings, data)` gives its model.

    Args:
        base: a system whose settings, recipes and other choices it takes over, and whose runs it
            can start from.
        settings: dataclasses whose fields become its `--set` keys.
        parts: gives further groups of such dataclasses, which depend on the settings.
        preset: settings that make it this system, whatever the recipe.
        recipes: by name, each as a recipe file would hold it.
        reads: the kinds of feature that it is trained on.
        also_reads: other lists of kinds that serve as well.
        translates_with_pictures: False if only training needs them.
        tokenizer: by default SentencePiece's BPE.
        starts_from: the system whose run it is meant to be given with `--from`.
    """
    if name in SYSTEMS and not SYSTEMS[name].plugin:
        raise UserError(f"The model {name} is built in. Choose another name.")
    if not set(chain(reads or (), *(also_reads or ()))) <= set(KINDS):
        raise UserError(f"reads must list some of {', '.join(KINDS)}, not {reads!r}.")
    system = find_system(base) if base else System(name, build, family=name)
    known = dict(system.recipes)
    for recipe, content in (recipes or {}).items():
        known[recipe] = make_recipe(recipe, content, known)
    given: dict[str, Any] = {"parts": parts, "also_reads": also_reads, "tokenizer": tokenizer}
    given |= {"translates_with_pictures": translates_with_pictures}
    # `add_reader` stands between this function and the file that the user wrote.
    callers = [x for x in traceback.extract_stack() if x.name not in ("add_system", "add_reader")]
    caller = Path(callers[-1].filename)
    system = replace(
        system,
        name=name,
        build=build,
        settings=(*system.settings, *settings),
        preset={**system.preset, **(preset or {})},
        recipes=known,
        reads=system.reads if reads is None else tuple(reads),
        starts_from=starts_from,
        plugin=None if caller == Path(__file__) else caller.name,
        **{key: value for key, value in given.items() if value is not None},
    )
    check_used(system, system.preset, system.resolve(system.preset))
    SYSTEMS[name] = system


def find_system(name: str) -> System:
    if name not in SYSTEMS:
        raise UserError(f"There is no model {name}. The models: {', '.join(SYSTEMS)}.")
    return SYSTEMS[name]


def check_known(names: Iterable[str], where: str = "") -> None:
    """Refuses a key that no system has."""
    known = keys_of(*chain(*(system.sections(system.preset) for system in SYSTEMS.values())))
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]}? " if close else ""
            raise UserError(f"There is no setting {name}{where}. {hint}`mmt list` shows them all.")


def check_used(system: System, names: Iterable[str], used: Iterable[str]) -> None:
    if idle := sorted(set(names).difference(used)):
        check_known(idle)
        raise UserError(
            f"The setting {idle[0]} has no effect on {system.name} as set up here. Leave it out."
        )


def usable_keys(settings: Settings, has_parent: bool) -> set[str]:
    """Those that `--set` may change."""
    inherits = has_parent or settings.get("text_stage")
    idle = {"text_stage": has_parent, "inherited_rate": not inherits}
    return {key for key in settings if not idle.get(key)}


def choose_settings(
    system: System, recipe: Recipe, overrides: Settings, parent: RunRecord | None = None
) -> dict[str, Any]:
    """The user's value, or else the system's own, the parent's, the recipe's or the default."""
    values = recipe.values(system.name, is_fine_tuning=bool(parent))
    own = {key: values[key] for key in recipe.keys_for(system.name, bool(parent))}
    own |= {**system.preset, **overrides}
    chosen = system.resolve(values | own)
    if parent:
        old = find_system(parent.model)
        theirs, before = old.model_parts(parent.settings), old.recipes.get(parent.recipe, recipe)
        not_kept = {*old.preset, *before.keys_for(old.name), *RUN_TIME_KEYS}
        for _ in range(2):  # The first round settles which parts this model has.
            shared = keys_of(*chain(*(x for x in system.model_parts(chosen) if x in theirs)))
            kept = {key: parent.settings[key] for key in shared.keys() - not_kept}
            chosen = system.resolve(values | kept | own)
        chosen |= {"text_stage": False} if "text_stage" in chosen else {}
    check_used(system, overrides, usable_keys(chosen, bool(parent)))
    for kind in system.sections(chosen):
        section(kind, chosen)  # A section checks that its keys fit together.
    return chosen


def add_reader(
    name: str, reader: type[Reader], reads: Sequence[str], *, place: str = "decoder"
) -> None:
    """Adds the system `name`: the Transformer, with one `reader` for each kind that it `reads`.

    At the `place` "decoder", the settings `placement` and `reading_layers` choose the site; by
    default it is the last layer's source context, as in DCCN. At "encoder" the reader changes the
    encoder's final states. At "encoder-sublayer" and "decoder-sublayers", its result is added to
    the states in a sub-layer of its own: after the encoder, or in each decoder layer.
    """
    if not (isinstance(reader, type) and issubclass(reader, Reader)):
        raise UserError(f"reader must be a subclass of mmt_models.Reader, not {reader!r}.")
    if len(reads) not in (1, 2) or not set(reads) <= set(KINDS):
        raise UserError(f"reads must list one or two of {', '.join(KINDS)}, not {reads!r}.")
    if place not in PLACES:
        raise UserError(f"place must be one of {', '.join(PLACES)}, not {place!r}.")
    part = reader.settings_class, *([PlacementSettings] if place == "decoder" else [])
    # A reader may ask for any key of the Transformer systems, whether or not its run uses it.
    defaults = resolve([TrainingSettings, PlacementSettings, *map(reader_choice, KINDS)], {})

    def build(settings: Settings, data: DataSpec) -> MultimodalTransformer:
        return MultimodalTransformer({**defaults, **settings}, data, reader, place)

    add_system(name, build, base="transformer", parts=lambda *_: [part], reads=reads)


def _add_transformers() -> None:
    """The systems of Lin et al. 2020, and the two Transformers that they compare with."""
    recipes, both = built_in_recipes("transformer"), ("grid", "regions")
    add_system("transformer", Transformer, settings=[TransformerSettings], recipes=recipes)
    add = partial(add_system, base="transformer")
    attend = partial(add, settings=[AttentionSettings], reads=both, also_reads=[["grid"]])
    for name, place in (("encoder", "encoder-sublayer"), ("doubly", "decoder-sublayers")):
        build = partial(MultimodalTransformer, reader=CrossAttentionReader, place=place)
        attend(f"{name}-attention", build)
    add("dccn", DCCN, parts=DCCN.parts, reads=both)
    ablate = partial(add_system, build=DCCN, base="dccn")
    ablate("dccn-global", reads=["grid"])
    ablate("dccn-regional", reads=["regions"])
    ablate("dccn-attend-regions", preset={"regions_reader": "attention"})
    ablate("dccn-attend-grid", preset={"grid_reader": "attention"})
    ablate("dccn-attend-both", preset={"grid_reader": "attention", "regions_reader": "attention"})
    ablate("dccn-unguided", preset={"grid_reader": "agreement", "regions_reader": "agreement"})
    imagine = partial(add, reads=["pooled"], translates_with_pictures=False)
    imagine("imagination", Imagination, settings=[ImaginationSettings])
    revise = partial(add, reads=["grid"], also_reads=[["regions"]], starts_from="transformer")
    revise("deliberation", Deliberation, settings=[DeliberationSettings, AttentionSettings])


def _add_recurrent() -> None:
    """The systems of Toyama et al. 2016, and the recurrent ones that the papers compare with."""
    add_system("nmt", RecurrentModel, settings=[RecurrentSettings], recipes=built_in_recipes("nmt"))
    add = partial(add_system, base="nmt")
    add("vnmt", latent.VNMT, settings=[latent.LatentSettings], starts_from="nmt")
    blind = partial(add, translates_with_pictures=False)
    stage = partial(blind, base="vnmt", starts_from="vnmt", settings=[latent.PictureSettings])
    stage("g", latent.WholePicture, reads=["pooled"], also_reads=[["crops"]])
    stage = partial(stage, settings=[latent.PictureSettings, latent.ObjectSettings])
    stage("g+o-avg", latent.AveragedObjects, reads=["crops"])
    stage("g+o-rnn", latent.RecurrentObjects, reads=["crops"])
    stage("g+o-txt", latent.ObjectsAsWords, reads=["crops"])
    blind("latent-mmt", LatentMMT, settings=[LatentMMTSettings], reads=["pooled"])
    add("trg-mul", TargetMultiplication, reads=["pooled"])
    add("fusion-conv", FusionConv, reads=["grid"])
    add("stochastic-attention", StochasticAttention, settings=[StochasticSettings], reads=["grid"])
    add("huang", ParallelPasses, reads=["crops"], also_reads=[["pooled"]])


def _add_pretrained() -> None:
    add = partial(add_system, build=AdaptedTranslator)
    root = partial(add, settings=[AdapterSettings], tokenizer=PretrainedTokenizer)
    root("pretrained-text", recipes=built_in_recipes("pretrained"))
    add("pretrained", base="pretrained-text", parts=PictureReader.parts, reads=["grid"])


_add_transformers()
_add_recurrent()
_add_pretrained()
