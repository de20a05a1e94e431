"""The config schema: what it accepts, what it rejects, and its conversion to and from plain dictionaries."""

import json
import pickle
import subprocess
import sys

import hydra
import pytest
from omegaconf import OmegaConf

from captioner import UserError
from captioner.config.composition import compose
from captioner.config.fields import Role
from captioner.config.option_files import CONFIGS
from captioner.config.schema import EvaluateConfig, ObjectivesConfig, TrainConfig
from captioner.registry import build_component
from captioner.vision.extractor import FILE_KEYS
from tests.runs import list_options

REQUIRED = {"coco": ["data.root=/missing"], "flickr30k": ["data.root=/missing"], "dbm_captions": ["init_from=/missing"]}


@pytest.mark.parametrize("experiment", list_options("experiment"))
def test_typed_config_equals_what_hydra_composes(experiment):
    overrides = [f"experiment={experiment}", *REQUIRED.get(experiment, [])]
    with hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"):
        expected = OmegaConf.to_container(hydra.compose("train", overrides), resolve=True)
    # As JSON, which distinguishes 1 from 1.0 and keeps the order of the keys, as digests do.
    assert json.dumps(compose("train", overrides).to_dict()) == json.dumps(expected)


def test_sections_are_typed_and_keep_counts_apart_from_fractions():
    config = compose("train", ["trainer.limit_train_batches=1", "trainer.limit_val_batches=1.0", "snapshots=thinned"])
    assert (config.loader.batch_size, config.snapshots.burn_in) == (50, 0.3)
    assert config.describer is None
    assert json.dumps([config.trainer.limit_train_batches, config.trainer.limit_val_batches]) == "[1, 1.0]"
    evaluation = compose("evaluate", ["trainer=ddp", "limit=3"], config)
    assert isinstance(evaluation, EvaluateConfig)
    assert (evaluation.limit, evaluation.data) == (3, config.data)


def test_integer_value_of_a_float_key_is_stored_as_an_integer():
    config = compose("train", ["schedule.final=1"])
    assert json.dumps(config.to_dict()["schedule"]["final"]) == "1"  # 1.0 would change the run directory's name


def test_replace_returns_a_validated_copy():
    config = compose("train", [])
    modified = config.replace(seed=3, decode=config.decode.replace(max_length=7, beam_size=2))
    assert modified == compose("train", ["seed=3", "decode.max_length=7", "decode.beam_size=2"])
    assert (modified.decode.max_length, modified.decode.get_option("beam_size")) == (7, 2)
    assert (config.seed, config.decode.max_length) == (0, "auto")
    with pytest.raises(UserError, match="seed must be a whole number, 0 or more; got -1"):
        config.replace(seed=-1)


def test_config_shares_no_state_with_its_dictionaries_and_can_be_pickled():
    values = compose("train", ["boltzmann=dbm"]).to_dict()
    config = TrainConfig.from_dict(values)
    for dictionary in (values, config.to_dict()):
        dictionary["objectives"]["boltzmann"]["pretraining"].clear()
    assert config.objectives.get_objectives()["boltzmann"].get_option("pretraining") == [6, 6, 8]
    assert pickle.loads(pickle.dumps(config)).to_dict() == config.to_dict()


def test_objectives_keep_the_order_of_the_config():
    objectives = {name: {"kind": name, "weight": 1} for name in ("ranking", "self_critical", "caption")}
    assert list(ObjectivesConfig.from_dict(objectives).get_objectives()) == list(objectives)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+augment=flip", "There is no setting 'augment'; got augment='flip'."),
        ("+model.widht=8", "no setting 'model.widht'; got model.widht=8. Did you mean model.width?"),
        ("+loader.shuffle=false", "no setting 'loader.shuffle'"),
        ("+schedule.warmup=3", "Did you mean schedule.warmup_steps?"),
        ("trainer.max_epoch=3", "got trainer.max_epoch=3. Did you mean trainer.max_epochs?"),
        ("+trainer.max_epoch=3", "Did you mean trainer.max_epochs?"),
        ("generator.hiden=3", "got generator.hiden=3. Did you mean generator.hidden?"),
        ("generater=lstm", "Did you mean generator?"),
        ("objectives.caption.label_smothing=0.1", "Did you mean objectives.caption.label_smoothing?"),
        ("seed=true", "seed must be a whole number, 0 or more; got True."),
        ("seed=1.0", "seed must be a whole number, 0 or more; got 1.0."),
        ("~seed", "seed is missing."),
        ("model=3", "model must be a mapping of settings; got 3."),
        ("averaging.decay=2", "averaging.decay must be a fraction above 0 and up to 1.0, or null; got 2."),
        ("schedule.final=nan", "schedule.final must be a number, 0 or more; got nan."),
        ("trainer.precision=64", "trainer.precision must be one of auto, bf16-mixed"),
        ("trainer.devices=[0,-2]", "or a list of GPU indices; got [0, -2]."),
        ("decode.max_length=long", "decode.max_length must be a whole number, 1 or more, or auto"),
        ("+objectives.custom.kind=my.Loss", "objectives.custom.weight is missing."),
        ("objectives.ranking.weight=-1", "objectives.ranking.weight must be a number, 0 or more; got -1."),
        ("+objectives.custom=3", "objectives.custom must be a mapping of settings; got 3."),
        ("name=a/b", "name must be text with no slash"),
    ],
)
def test_error_names_key_and_value(overrides, message):
    with pytest.raises(UserError) as error:
        compose("train", overrides.split())
    assert message in str(error.value)


def test_component_option_is_checked_against_constructor():
    spec = compose("train", ["+ranking_loss.margn=2"]).ranking_loss
    with pytest.raises(UserError, match=r"Got margn=2\. Did you mean margin\?"):
        build_component("ranking_loss", spec)


def test_saved_config_gains_new_keys_and_loses_ignored_ones():
    saved = compose("train", []).to_dict() | {"augment": "flip", "describer": {"hidden": 8}}
    del saved["encoder"]
    saved["trainer"].pop("min_steps", None)
    config = TrainConfig.from_saved(saved).to_dict()
    assert config["trainer"]["min_steps"] == 400
    assert not config.keys() & {"augment", "describer"}
    assert config["encoder"] == {"kind": "none"}


def test_null_removes_a_group():
    config = compose("train", ["experiment=end_to_end", "generator@describer=null", "snapshots=null", "encoder=null"])
    assert not config.to_dict().keys() & {"describer", "snapshots"}
    assert config.encoder.kind == "none"
    assert compose("train", ["experiment=null"]) == compose("train", [])


def test_several_loggers_get_separate_sections():
    loggers = compose("train", ["logger=[wandb,mlflow]"]).logger.to_dict()
    assert (loggers["wandb"]["kind"], loggers["mlflow"]["kind"]) == ("wandb", "mlflow")


def test_extractor_and_schema_agree_on_relocatable_files():
    keys = {key for key in TrainConfig.iterate_keys() if {Role.PATH, Role.INHERITED} <= TrainConfig.get_roles(key)}
    assert keys == set(FILE_KEYS) == {"regions.file", "regions.weights", "backbone.file"}


def test_help_does_not_import_schema():
    command = [sys.executable, "-X", "importtime", "-m", "captioner", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "hydra" in result.stderr
    assert "pydantic" not in result.stderr
