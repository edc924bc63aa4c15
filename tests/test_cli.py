import io
import os
import subprocess
import sys

import pytest

import yolonsa
from yolonsa import api
from yolonsa.cli import VERBS, main
from yolonsa.terminal import console

INVALID_COMMANDS = {
    "trian data=demo.yaml": "Unknown verb 'trian'. Did you mean 'train'?",
    "data=demo.yaml": "Choose from: check, compare",
    "train data=demo.yaml epocs=3": "Unknown key 'epocs'. Did you mean 'epochs'?",
    "train data=demo.yaml IMGSZ=320": "Did you mean 'imgsz'?",
    "train data=demo.yaml scheme=ycsvt": "Unknown scheme 'ycsvt'. Did you mean 'ycsvr'?",
    "train data=demo.yaml scheme=ycsvr rael.epochs=3": "Unknown stage 'rael'. Did you mean 'real'?",
    "train data=demo.yaml scheme=ycsvr real.epocs=3": "Unknown key 'epocs'. Did you mean 'epochs'?",
    "train data=demo.yaml scheme=ycsvr real.epochs=many": "epochs=many",
    "train data=demo.yaml freeze=neck+haed": "Unknown part 'haed'. Did you mean 'head'?",
    "train data=demo.yaml freeze=all": "Choose from: backbone, head, neck, none.",
    "train data=demo.yaml mixup=0.1": "mixup=0.1 is not supported: images are combined only by mosaic= and paste=.",
    "train data=demo.yaml optimizer=NAdam": "Use AdamW in place of Adam and its variants",
    "train data=demo.yaml imgsz=32": "imgsz=32: expected at least 64.",
    "train data=demo.yaml adapt.imgsz=320": "Write imgsz= for the whole run.",
    "train data=demo.yaml views=heavy": "Write STAGE.views= for one stage.",
    "train data=demo.yaml zzz=1": "Unknown key 'zzz'. For the keys, run: yolonsa train --help",
    "compare data=demo.yaml patience=5,10": "val labels never stop a run",
    "val model=best.pt lr0=0.1": "lr0= is a key of train, and not of val.",
    "val model=best.pt device=-1": "device=-1: expected GPU indices",
    "segment train data=demo.yaml": "task=segment is not supported",
    "track model=best.pt": "Run yolo track on the weights.",
    "train data=demo.yaml scheme=ycvr freeze=backbone+neck+head": "freezes every part",
    "train data=demo.yaml imgsz = 320": "'imgsz' is not key=value",
    "train data=": "'data=' is not key=value",
    "train seed=1 seed=2": "seed= is given twice",
    "train --epochs 3": "'--epochs' is not key=value",
    "val data=demo.yaml": "model= is required",
    "predict model=best.pt sorce=photos": "Did you mean 'source'?",
    "label model=best.pt source=photos format=voc": "'yolo' or 'coco'",
    "export model=best.pt fromat=onnx": "Did you mean 'format'?",
    "check dta=demo.yaml": "Did you mean 'data'?",
    "compare data=demo.yaml sheme=ycvr,ycsvr": "Did you mean 'scheme'?",
    "sweep data=demo.yaml smaples=10,20": "Did you mean 'samples'?",
}


@pytest.fixture(autouse=True)
def _use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", INVALID_COMMANDS)
def test_invalid_command_prints_one_error_line_and_writes_nothing(command, capsys, tmp_path):
    assert main(command.split()) == 1
    captured = capsys.readouterr()
    (line,) = captured.err.splitlines()
    assert line.startswith("Error: ") and INVALID_COMMANDS[command] in line
    assert not captured.out and not list(tmp_path.iterdir())


def test_errors_and_help_do_not_import_torch():
    script = """
import sys
from yolonsa.cli import main
for command in sys.argv[1:]:
    main(command.split())
    assert "torch" not in sys.modules, command
"""
    commands = [*INVALID_COMMANDS, "help", "version", *(f"{verb} --help" for verb in VERBS)]
    process = subprocess.run([sys.executable, "-c", script, *commands], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr.splitlines()[-1]


def test_version_flag_prints_package_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"{yolonsa.__version__}\n"


def test_module_entry_point_exits_with_status_1_on_error():
    process = subprocess.run([sys.executable, "-m", "yolonsa", "trian"], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (1, "Error: Unknown verb 'trian'. Did you mean 'train'?\n")


def test_help_lists_every_verb_and_key(capsys):
    assert main([]) == 0
    overview = capsys.readouterr().out
    for verb, keys in VERBS.items():
        assert f"  {verb} " in overview
        assert main([verb, "--help"]) == 0
        verb_help = capsys.readouterr().out
        assert all(f"  {key}=" in verb_help for key in keys.model_fields)


def test_arguments_reach_the_verb_unmodified(monkeypatch):
    calls = []
    monkeypatch.setattr(api, "train", lambda **keys: calls.append(keys))
    assert main(["train", "target=my photos/day=1", "real.epochs=3", "name=007"]) == 0
    assert calls == [{"target": "my photos/day=1", "real.epochs": "3", "name": "007"}]


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, 130), (PermissionError("runs"), 1)])
def test_interrupt_and_os_error_return_an_exit_status(error, status, monkeypatch):
    def raise_error():
        raise error

    monkeypatch.setattr(api, "train", raise_error)
    assert main(["train"]) == status


def test_unencodable_character_is_escaped(monkeypatch):
    output_buffer = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output_buffer, "ascii"))
    monkeypatch.setattr(api, "train", lambda: console.print("blé"))
    assert main(["train"]) == 0
    assert output_buffer.getvalue().strip() == rb"bl\xe9"


def test_closed_output_pipe_gives_exit_status_0():
    script = """
import logging, sys
from yolonsa import api, cli, terminal
api.train = terminal.log_to_console()(lambda: [logging.getLogger("yolonsa").info("line") for _ in range(3)])
sys.exit(cli.main(["train"]))
"""
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as output:
        process = subprocess.run([sys.executable, "-c", script], stdout=output, stderr=subprocess.PIPE)
    assert (process.returncode, process.stderr) == (0, b"")
