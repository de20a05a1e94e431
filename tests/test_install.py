import os
import subprocess
import sys
from pathlib import Path


def test_the_wheel_trains_and_captions_outside_the_checkout():
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    script = Path(__file__).parents[1] / "scripts/check_install"
    process = subprocess.run([script, "wheel"], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
