"""The command line's help. It is plain text so that it can be shown without importing torch."""

from importlib.resources import files
from pathlib import Path


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(files("accent_torch.configs"))).glob("*.yaml"))}


_REPORT_OPTIONS = """\
  --shortcuts false          skip the check of what duration, the pauses and the recording format score alone
"""
_LISTENER_OPTIONS = """\
  --listening_key KEY.csv    with --answers FOLDER, sets the listeners of a `listen` test beside the model
"""
_PAPER_OPTIONS = """\
  --protocol kfold           with --folds 5; by default the paper's own: holdout for visual, loso for audio
  --baseline false           leave out the audio paper's HMM baseline, which takes most of the time
"""
_TUNING_OPTIONS = """\
  --trainer.max_epochs 20    fine-tune the solved model by gradient, and keep the result if it is better
"""
_OWN_OPTIONS = {
    "fit": _TUNING_OPTIONS + "  --ckpt_path FILE           resume fine-tuning from DIR/checkpoints/last.ckpt\n",
    "validate": _REPORT_OPTIONS,
    "test": _REPORT_OPTIONS + _LISTENER_OPTIONS,
    "evaluate": _TUNING_OPTIONS + _REPORT_OPTIONS + _LISTENER_OPTIONS,
    "paper": _PAPER_OPTIONS + _REPORT_OPTIONS + _LISTENER_OPTIONS,
}
_RECIPE = "--config RECIPE --data.manifest FILE"
_MODEL = "--ckpt_path MODEL --data.manifest FILE"
COMMANDS = {
    "demo": ("[MANIFEST] [--out DIR]", "run both methods on a generated corpus, or on yours"),
    "manifest": ("KIND SOURCE --out FILE", "write a manifest for a corpus in a known layout"),
    "check": ("--data.manifest FILE", "report what is wrong with a corpus"),
    "fit": (f"{_RECIPE} --out DIR", "fit a recipe, and write DIR/model.ckpt"),
    "validate": (f"{_MODEL} [--out DIR]", "score a model on the validation split"),
    "test": (f"{_MODEL} [--out DIR]", "score a model on the test split, or on every row"),
    "evaluate": (
        f"{_RECIPE} --out DIR [--protocol holdout|kfold|loso] [--folds 5]",
        "fit and score a recipe on different speakers",
    ),
    "predict": ("--ckpt_path MODEL --out FILE.csv (--data.manifest FILE | MEDIA ...)", "classify recordings"),
    "extract": (f"{_RECIPE} --out STORE", "fill a feature store, continuing where an earlier run stopped"),
    "align": ("--data.manifest FILE --out DIR [--ckpt_path ALIGNER]", "write TextGrids from transcripts"),
    "explain": ("--ckpt_path MODEL --out DIR MEDIA ...", "show what decided the accent of a recording"),
    "listen": ("--data.manifest FILE --out DIR", "build a blind listening test that opens in a browser"),
    "paper": ("visual|audio --data.manifest FILE --out DIR", "run a paper's whole protocol"),
    "benchmark": ("[--data.manifest FILE] --out FILE.json", "time each stage and each recipe"),
}
DATA_OPTIONS = """\
  --data.manifest FILE       CSV, TSV or JSON Lines with path, speaker and label columns
  --data.store STORE         use and add to this feature store
  --data.tier NAME           the TextGrid tier that holds the phones
  --data.recogniser NAME     transcribes rows with no alignment or transcript (default: openai/whisper-base)
  --model.aligner.lexicon F  a pronunciation dictionary, with --model.aligner.language if it is not English
  --data.mouth_only true     the videos are already cropped to the mouth
  --data.num_workers 4       decoder processes for each rank (default: a core each)
  --data.batch_mb 512        memory budget of a batch
  --data.timeout 120         seconds before a silent decoder is stopped and its row fails
  --data.retry_failed true   try rows again that the store has as failed
  --trainer.accelerator cpu  cpu or gpu (default: gpu, if there is one)
  --trainer.devices 2        processes on each node, one for each GPU
  --seed_everything 0        the seed of splits, samples and k-means
  --print_config             print every setting as YAML; any of them can be given as --a.b.c VALUE
  --help-all                 describe every option, Lightning's included (takes a few seconds)
"""


def _recipe_list() -> str:
    lines = [f"  {name:16}{path.read_text().splitlines()[0].removeprefix('# ')}\n" for name, path in recipes().items()]
    return "RECIPE is a YAML file, or one of:\n" + "".join(lines)


def overview() -> str:
    commands = "".join(f"  {name:10}{summary}\n" for name, (_, summary) in COMMANDS.items())
    return (
        "usage: accent-torch COMMAND [options]\n\nAccent classification from speech and from lips.\n\n"
        f"{commands}\n{_recipe_list()}\n`accent-torch COMMAND --help` shows a command's options."
    )


def command_help(command: str) -> str:
    arguments, summary = COMMANDS[command]
    text = f"usage: accent-torch {command} {arguments}\n\n{summary[0].upper()}{summary[1:]}.\n\n"
    text += _OWN_OPTIONS.get(command, "") + DATA_OPTIONS
    if "RECIPE" in arguments:
        text += f"\n{_recipe_list()}\nTo change a setting: --model.head.descriptor dwt\n"
    return text.rstrip()
