"""`check`'s rules on the Trainer's start-up, against the real Trainer."""

from dsbatch.job_files.tools.options import Options
from dsbatch.job_files.tools.trainer import Trainer
from tests.launched.harness import Cases


def test_check_refuses_what_the_trainer_does(tmp_path):
    verdicts = Cases("trainer_start_up", tmp_path, 1, kind="cpu")["verdicts"]
    assert sum(is_refused for *_, is_refused in verdicts) == 6
    for settings, config, is_refused in verdicts:
        options = Options(settings | {"deepspeed": config}, {}, 1)
        rules = *Trainer().rules(), *Trainer().start_up_rules()
        assert any(list(rule(options)) for rule in rules) == is_refused, settings
